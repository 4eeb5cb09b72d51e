// Reads what transcripts.py and embedding.py write. Users' text only ever becomes text nodes, never HTML.
const viewer = document.getElementById("rollouts");
const searchBox = viewer.querySelector("input[type=search]");
const sortMenu = viewer.querySelector("select[name=sort]");
const filterMenus = [...viewer.querySelectorAll("select:not([name=sort])")];
const list = viewer.querySelector(".list");
const listBody = list.querySelector("tbody");
const detail = viewer.querySelector(".detail");

const groups = JSON.parse(document.getElementById("rollout-data").textContent);
const rollouts = groups.flatMap((group) =>
  group.rollouts.map((rollout, index) =>
    Object.assign(rollout, { group, step: group.step, split: group.split, number: index + 1 }),
  ),
);
const state = {
  matches: [],
  searchPattern: null,
  current: null,
  compared: new Set(),
  showsTokens: false,
  showsPrompt: true,
};
const ROWS_AT_ONCE = 60;

// Unscored rollouts go last in either direction.
const byReward = (sign) => (a, b) => (a.reward === null) - (b.reward === null) || sign * (a.reward - b.reward);
const ORDERS = {
  "latest step": (a, b) => b.step - a.step,
  "earliest step": (a, b) => a.step - b.step,
  "highest reward": byReward(-1),
  "lowest reward": byReward(1),
};

// Text

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

function formatNumber(value) {
  if (typeof value !== "number") return "none";
  return String(Number.isInteger(value) || Math.abs(value) >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

function plainText(text = "") {
  return typeof text === "string" ? text : `${text.head} … ${text.tail}`;
}

function highlighted(text) {
  if (!state.searchPattern) return text;
  return text.split(state.searchPattern).map((piece, index) => (index % 2 ? element("mark", "", piece) : piece));
}

function omission(count, noun) {
  return element("span", "omitted", `${count.toLocaleString("en")} ${noun} left out`);
}

function textNodes(text, className = "") {
  if (typeof text === "string") return element("span", className, highlighted(text));
  return [textNodes(text.head, className), omission(text.omitted, "characters"), textNodes(text.tail, className)];
}

function itemNodes(items = [], noun, render) {
  return items.map((item) => (item?.omitted_items ? omission(item.omitted_items, noun) : render(item)));
}

function messageText(message) {
  const calls = (message.calls ?? []).flatMap((call) => [call.name, call.arguments]);
  return [message.reasoning, message.content, ...calls].filter(Boolean).map(plainText).join(" ");
}

function searchedText(rollout) {
  const messages = [rollout.group.prompt, rollout.opening ?? [], rollout.messages ?? []].flat();
  const pieces = (rollout.sequences ?? []).flatMap((sequence) => sequence.pieces ?? []);
  const texts = [rollout.reason, rollout.critique, rollout.answer, ...pieces.map((piece) => piece.text)];
  return [...messages.map(messageText), ...texts.map(plainText)].join("\n").toLowerCase();
}

// One rollout

function endingBadge(rollout) {
  return element("span", `badge ${rollout.ending}`, rollout.ending.replace("_", " "));
}

/** `policyClass` marks an assistant's message. A prompt has none, as the policy wrote no part of it. */
function messageNode(message, policyClass) {
  const mark = message.role === "assistant" ? policyClass : "";
  const block = (text, style) => text && element("div", `text ${style}`, textNodes(text, mark));
  const label = (...texts) => element("div", "label", highlighted(texts.filter(Boolean).map(plainText).join(" · ")));
  const callNode = (call) =>
    element("div", "aside", label("tool call", call.name, call.id), block(call.arguments, "code"));
  return element(
    "div",
    mark ? `message from-${mark}` : "message",
    label(message.role, message.name, message.call_id),
    message.reasoning && element("div", "aside", label("reasoning"), block(message.reasoning, "reasoning")),
    block(message.content, message.role === "tool" ? "code result" : ""),
    itemNodes(message.calls, "tool calls", callNode),
    !messageText(message) && element("div", "muted", "(empty)"),
  );
}

function messageNodes(messages, policyClass = "") {
  return itemNodes(messages, "messages", (message) => messageNode(message, policyClass));
}

function messageView(rollout, policyClass) {
  return [
    rollout.opening && [
      element("div", "label", rollout.is_guided
        ? "Sampled under this, and trained on the plain prompt"
        : "The environment opened with this, in place of the prompt"),
      messageNodes(rollout.opening),
      element("div", "label", "Response"),
    ],
    rollout.messages ? messageNodes(rollout.messages, policyClass) : element("p", "muted", "The response is empty."),
  ];
}

function tokenView(rollout, policyClass) {
  if (!rollout.sequences) {
    return [element("p", "muted", "Its exact tokens were not logged."), messageView(rollout, policyClass)];
  }
  const pieceNodes = (piece) => textNodes(piece.text, piece.by_policy ? policyClass : "");
  return itemNodes(rollout.sequences, "sequences", (sequence) =>
    element(
      "div",
      "message",
      element("div", "label", "sequence"),
      element("div", "text code", itemNodes(sequence.pieces, "runs of tokens", pieceNodes)),
    ),
  );
}

function scoreNode(rollout) {
  const entry = (name, ...content) => [element("dt", "", name), element("dd", "", content)];
  const pair = (name, value) => element("div", "", element("b", "", formatNumber(value)), "  ", textNodes(name));
  const turnReward = (value) => `${formatNumber(value)}   `;
  return element(
    "dl",
    "score",
    rollout.parts && entry("Parts", Object.entries(rollout.parts).map(([name, value]) => pair(name, value))),
    rollout.turn_rewards && entry("By turn", itemNodes(rollout.turn_rewards, "turns", turnReward)),
    rollout.spans && entry("Spans", itemNodes(rollout.spans, "spans", (span) => pair(span.text, span.reward))),
    rollout.answer && entry("Answer", textNodes(rollout.answer)),
    rollout.reason && entry("Reason", textNodes(rollout.reason)),
    rollout.critique && entry("Critique", textNodes(rollout.critique)),
  );
}

function legend(rollout) {
  if (rollout.untrained_because) {
    const explanation = `. Left out of training: ${rollout.untrained_because}.`;
    return [element("span", "written", "Written by the policy"), explanation];
  }
  const isPenalised = rollout.reward === null && rollout.response_fault;
  return [element("span", "trained", "Trained tokens"), isPenalised && ". Penalised: it made its own scoring fail."];
}

function card(rollout) {
  const policyClass = rollout.untrained_because ? "written" : "trained";
  const statistics = Object.entries(rollout.statistics ?? {}).map(([name, value]) =>
    `${name} ${formatNumber(value)}`.replaceAll(" ", "\u00a0"),
  );
  const view = state.showsTokens && hasTokens(rollout.group) ? tokenView : messageView;
  const reward = rollout.reward === null ? "no reward" : `reward ${formatNumber(rollout.reward)}`;
  return element(
    "article",
    "",
    element(
      "header",
      "",
      element("h4", "", `#${rollout.number} · ${reward}`),
      endingBadge(rollout),
      element("p", "muted", statistics.join("\u00a0· ")),
      element("p", "legend", legend(rollout)),
    ),
    scoreNode(rollout),
    element("div", "transcript", view(rollout, policyClass)),
  );
}

// One group

function hasTokens(group) {
  return group.rollouts.some((rollout) => rollout.sequences);
}

function button(label, isPressed, change) {
  const node = element("button", "", label);
  node.setAttribute("aria-pressed", isPressed);
  node.addEventListener("click", () => {
    // Drawing replaces every button, which would lose a keyboard's place.
    const position = [...detail.querySelectorAll("button")].indexOf(node);
    change();
    drawDetail();
    detail.querySelectorAll("button")[position].focus();
  });
  return node;
}

function memberButtons(members) {
  const isWhole = state.compared.size === members.length;
  const toggleAll = () => (state.compared = new Set(isWhole ? [state.current] : members));
  const toggle = (rollout) => () => {
    if (!state.compared.has(rollout)) state.compared.add(rollout);
    else if (state.compared.size > 1) state.compared.delete(rollout);
  };
  const label = (rollout) => [element("span", "muted", `#${rollout.number}: `), formatNumber(rollout.reward)];
  return element(
    "div",
    "members",
    button(`Compare all ${members.length}`, isWhole, toggleAll),
    element("span", "muted", "or pick by reward:"),
    members.map((rollout) => button(label(rollout), state.compared.has(rollout), toggle(rollout))),
  );
}

function viewButtons() {
  return element(
    "div",
    "views",
    button("Messages", !state.showsTokens, () => (state.showsTokens = false)),
    button("Exact tokens", state.showsTokens, () => (state.showsTokens = true)),
  );
}

function noTokensNote() {
  return groups.some(hasTokens) && element("span", "muted", "Exact tokens are logged only for a step's first groups.");
}

function promptNode(group) {
  const messages = element("div", "", messageNodes(group.prompt));
  const node = element("details", "prompt", element("summary", "", "Prompt"), messages);
  node.open = state.showsPrompt;
  node.addEventListener("toggle", () => (state.showsPrompt = node.open));
  return node;
}

function drawDetail() {
  if (!state.current) return detail.replaceChildren();
  const group = state.current.group;
  const members = [...group.rollouts].sort(ORDERS["highest reward"]);
  const heading = element("h3", "", `Step ${group.step} · ${group.split} · group ${group.index}`);
  detail.replaceChildren(
    element("div", "controls", heading, hasTokens(group) ? viewButtons() : noTokensNote()),
    promptNode(group),
    members.length > 1 ? memberButtons(members) : element("div", "members"),
    element("div", "cards", members.filter((rollout) => state.compared.has(rollout)).map(card)),
  );
}

// The list

function preview(messages = [], role) {
  const message = messages.findLast((message) => message.role === role) ?? {};
  return (plainText(message.content) || messageText(message)).slice(0, 200);
}

function listRow(rollout) {
  const row = element(
    "tr",
    "",
    element("td", "step", String(rollout.step)),
    element("td", "split", rollout.split),
    element("td", "group", String(rollout.group.index)),
    element("td", "reward", formatNumber(rollout.reward)),
    element("td", "ending", endingBadge(rollout)),
    element("td", "asked", preview(rollout.group.prompt, "user")),
    element("td", "response", preview(rollout.messages, "assistant")),
  );
  row.tabIndex = -1;
  row.addEventListener("click", () => select(rollout));
  return row;
}

/** Rows are added as the list is scrolled, as laying out thousands on each keystroke makes typing lag. */
function extendList() {
  const nextMatches = state.matches.slice(listBody.rows.length, listBody.rows.length + ROWS_AT_ONCE);
  listBody.append(...nextMatches.map((rollout) => (rollout.row ??= listRow(rollout))));
}

function markRow(rollout, isCurrent) {
  if (!rollout) return;
  rollout.row.setAttribute("aria-current", isCurrent);
  rollout.row.tabIndex = isCurrent ? 0 : -1; // the list is one stop for Tab, and the arrow keys move within it
}

function select(rollout) {
  markRow(state.current, false);
  markRow(rollout, true);
  state.current = rollout;
  state.compared = new Set([rollout]);
  drawDetail();
}

function drawList() {
  const words = searchBox.value.toLowerCase().split(/\s+/).filter(Boolean);
  const escapedWords = words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  state.searchPattern = words.length ? new RegExp(`(${escapedWords.join("|")})`, "i") : null;
  const passesFilters = (rollout) =>
    filterMenus.every((menu) => !menu.value || menu.value === String(rollout[menu.name]));
  const hasWords = (rollout) => words.every((word) => (rollout.searchedText ??= searchedText(rollout)).includes(word));
  state.matches = rollouts.filter(passesFilters).filter(hasWords).sort(ORDERS[sortMenu.value]);
  listBody.replaceChildren();
  extendList();
  list.querySelector("p").hidden = state.matches.length > 0;
  list.scrollTop = 0;
  const counts = [state.matches, rollouts].map(({ length }) => length.toLocaleString("en"));
  viewer.querySelector("output").textContent = counts.join(" of ");
  select(state.matches[0]);
}

list.addEventListener("scroll", () => {
  if (list.scrollTop + 2 * list.clientHeight > list.scrollHeight) extendList();
});

list.addEventListener("keydown", (event) => {
  const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const rollout = move && state.matches[state.matches.indexOf(state.current) + move];
  if (!rollout) return;
  event.preventDefault();
  if (!rollout.row?.isConnected) extendList();
  select(rollout);
  rollout.row.focus({ preventScroll: true });
  rollout.row.scrollIntoView({ block: "nearest" });
});

for (const menu of filterMenus) {
  const values = new Set(rollouts.map((rollout) => String(rollout[menu.name])));
  menu.append(...[...values].map((value) => new Option(value.replace("_", " "), value)));
}
sortMenu.append(...Object.keys(ORDERS).map((name) => new Option(name)));
viewer.querySelector(".filters").addEventListener("input", drawList);
drawList();
