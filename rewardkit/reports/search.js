for (const section of document.querySelectorAll("section.searchable")) {
  const searchBox = section.querySelector("input");
  const filters = [...section.querySelectorAll("select")];
  const rows = [...section.querySelectorAll("tbody tr")].map((row) => ({
    row,
    text: [...row.cells].map((cell) => cell.textContent).join("\n").toLowerCase(),
  }));
  const update = () => {
    const words = searchBox.value.toLowerCase().split(/\s+/);
    for (const { row, text } of rows) {
      const passesFilters = filters.every((filter) => !filter.selectedIndex || filter.value === row.dataset[filter.name]);
      row.hidden = !(passesFilters && words.every((word) => text.includes(word)));
    }
    section.querySelector("output").textContent = `${rows.filter(({ row }) => !row.hidden).length} of ${rows.length}`;
  };
  section.addEventListener("input", update);
  update();
}
