// The table of all trials: its filter, its order, and finding a row.
const table = document.getElementById("trials");
const rows = [...table.tBodies[0].rows];
const filters = document.getElementById("filters");

// "4 bits" is one word, and the punctuation of a name is none.
const wordsOf = (text) => text.toLowerCase().replace(/(\d)[\s-]+bits?\b/g, "$1bits").match(/[^\s,;:()]*[^\s,;:().]/g) ?? [];
const labelsOf = (row) => [row.dataset.names, ...all("td:not(.n)", row).map((cell) => cell.textContent)];
const texts = new Map(rows.map((row) => [row, wordsOf(labelsOf(row).join(" ")).join(" ")]));

// A word that some row holds whole is matched whole, so that comb_1 does not find comb_15.
function rowsWith(word) {
  const whole = new RegExp(`(?<![a-z\\d])${word.replace(/[^\w]/g, "\\$&")}(?![a-z\\d])`);
  const found = rows.filter((row) => whole.test(texts.get(row)));
  return new Set(found.length ? found : rows.filter((row) => texts.get(row).includes(word)));
}

function filter() {
  const { search, status, bits, front } = filters.elements;
  const matches = wordsOf(search.value.replace(/(\d+ )?\S*…/, "")).map(rowsWith); // a chart may cut a name short
  for (const row of rows) {
    row.hidden = !(
      matches.every((found) => found.has(row)) &&
      ["", row.dataset.status].includes(status.value) &&
      ["", row.dataset.bits].includes(bits.value) &&
      (!front.checked || "front" in row.dataset)
    );
  }
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").textContent = `${shown} of ${rows.length} shown`;
}
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
filter();

// Whatever the order, each dataset's rows stay together and rows that are not ranked stay last.
const collator = new Intl.Collator("en", { numeric: true });
function sort(heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of all("th", table)) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (a, b) => {
    if (!heading.classList.contains("n")) return sign * collator.compare(a.textContent.trim(), b.textContent.trim());
    const [x, y] = [a.dataset.v, b.dataset.v];
    return x === undefined || y === undefined ? (x === undefined) - (y === undefined) : sign * (x - y);
  };
  const at = heading.cellIndex;
  const sorted = [...rows].sort((a, b) => a.dataset.group - b.dataset.group || compare(a.cells[at], b.cells[at]));
  table.tBodies[0].append(...sorted);
}

function reveal(key) {
  const row = rows.find((candidate) => candidate.dataset.trial === key);
  if (row.hidden) {
    filters.reset();
    filter();
  }
  for (const other of rows) other.classList.toggle("found", other === row);
  row.tabIndex = -1;
  row.focus({ preventScroll: true });
  row.scrollIntoView({ block: "center" });
}

onClick("#trials th", sort);
onClick("tr[data-key]", (line) => reveal(line.dataset.key));
