// The table of all trials: its filter, its order, and finding a row. Each trial is a tbody.
const table = document.getElementById("trials");
const rows = [...table.tBodies];
const filters = document.getElementById("filters");

// "4 bits" is one word, and the punctuation of a name is none.
const wordsOf = (text) => text.toLowerCase().replace(/(\d)[\s-]+bits?\b/g, "$1bits").match(/[^\s,;:()]*[^\s,;:().]/g) ?? [];
const runtimes = filters.dataset.runtimes.split(" ");
const known = rows.map((row) => {
  const said = all(".remark, .pill", row).map((each) => each.textContent);
  return { row, names: wordsOf(row.dataset.names), text: wordsOf([row.dataset.labels, ...said].join(" ")).join(" ") };
});

// A runtime, or a word that is some trial's name, matches names only and whole: woq does not find ao_woq, nor vllm a
// note that vLLM rejects a trial. Any other word may begin a name, or stand anywhere in the labels and notes.
function rowsWith(word) {
  let found = known.filter(({ names }) => names.includes(word));
  if (!found.length && !runtimes.includes(word)) {
    found = known.filter(({ names, text }) => names.some((name) => name.startsWith(word)) || text.includes(word));
  }
  return new Set(found.map(({ row }) => row));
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
  for (const other of all("thead th", table)) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const compare = (a, b) => {
    if (!heading.classList.contains("n")) return sign * collator.compare(a.textContent.trim(), b.textContent.trim());
    const [x, y] = [a.dataset.v, b.dataset.v];
    return x === undefined || y === undefined ? (x === undefined) - (y === undefined) : sign * (x - y);
  };
  const at = heading.cellIndex;
  const sorted = [...rows].sort((a, b) => a.dataset.group - b.dataset.group || compare(a.rows[0].cells[at], b.rows[0].cells[at]));
  table.append(...sorted);
}

function expand(row, open) {
  row.querySelector(".name button").setAttribute("aria-expanded", open);
  row.querySelector(".more").hidden = !open;
}

function reveal(key) {
  const row = rows.find((candidate) => candidate.dataset.trial === key);
  if (!row) return;
  if (row.hidden) {
    filters.reset();
    filter();
  }
  for (const other of rows) other.classList.toggle("found", other === row);
  expand(row, true);
  row.querySelector(".name button").focus({ preventScroll: true });
  row.scrollIntoView({ block: "center" });
}

onClick("#trials thead th", sort);
onClick("#trials tbody .name", (name) => {
  const row = name.closest("tbody");
  expand(row, row.querySelector(".more").hidden);
  row.scrollIntoView({ block: "nearest" });
});
onClick("tr[data-key]", (line) => reveal(line.dataset.key));
