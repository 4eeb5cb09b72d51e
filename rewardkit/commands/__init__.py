"""Each public function, with its settings and its report."""
