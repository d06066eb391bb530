// The address holds the question, in the words of `best`: #dataset=pydoc&for=vllm&max-bits=4.5. #trial=KEY finds a row.
function writeAddress() {
  const [tab, form] = [".tabs [aria-pressed=true]", ".board:not([hidden]) form"].map((each) => document.querySelector(each));
  const { runtime, goal, budget, limit } = form?.elements ?? {};
  const state = new URLSearchParams();
  if (tab) state.set("dataset", tab.textContent);
  if (runtime?.value) state.set("for", runtime.value);
  if (goal?.value === "budget") state.set(limit.value, budget.value);
  history.replaceState(null, "", `#${state}`);
}

function readAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  const tabs = all(".tabs button");
  showBoard(tabs.find((tab) => tab.textContent === state.get("dataset")) ?? tabs[0]);
  const form = document.querySelector(".board:not([hidden]) form");
  if (form) {
    form.reset();
    const { runtime, goal, budget, limit } = form.elements;
    const asked = [...limit.options].find((option) => state.has(option.value))?.value;
    if (runtime) runtime.value = state.get("for") ?? "";
    if (asked) [goal.value, limit.value, budget.value] = ["budget", asked, state.get(asked)];
    choose(form);
  }
  reveal(state.get("trial"));
}

for (const form of all("form.question")) form.addEventListener("input", writeAddress);
onClick(".tabs button", writeAddress);
for (const link of all("a[href^='#trial=']")) {
  link.addEventListener("click", (event) => {
    event.preventDefault(); // the address keeps the question
    reveal(new URLSearchParams(link.hash.slice(1)).get("trial"));
  });
}
addEventListener("hashchange", readAddress);
readAddress();
