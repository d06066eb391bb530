// Shows the answer to the chosen runtime and limit. The page holds every answer already, so no rule is applied here.
const signOf = (limit) => Number(limit.selectedOptions[0].dataset.sign);

function answerTo(form) {
  const { runtime, goal, budget, limit } = form.elements;
  const group = all("[data-runtime]", form.parentElement).find((each) => each.dataset.runtime === (runtime?.value ?? ""));
  const named = (name) => group.querySelector(`[data-case=${name}]`);
  if (named("refused")) return named("refused");
  if (goal.value === "recommended") return named("recommended");
  if (!budget.validity.valid) return named("invalid");
  if (budget.value === "") return named("unlimited");
  const steps = all(`[data-limit=${limit.value}]`, group);
  return steps.findLast((step) => Number(step.dataset.from) <= signOf(limit) * budget.valueAsNumber) ?? named(`none-${limit.value}`);
}

function choose(form) {
  const answer = answerTo(form);
  for (const each of all(".answer", form.parentElement)) each.hidden = each !== answer;
  for (const blank of all(".budget", answer)) blank.textContent = form.elements.budget.value;
  form.querySelector(".bound").textContent = signOf(form.elements.limit) > 0 ? "at most" : "at least";
  const picked = all(".answer:not([hidden])").map((each) => each.dataset.pick);
  for (const each of all(".call-out, tr[data-key], tbody[data-trial]")) {
    each.classList.toggle("picked", picked.includes(each.dataset.key ?? each.dataset.trial));
  }
}

for (const form of all("form.question")) {
  form.addEventListener("input", ({ target }) => {
    if (["budget", "limit"].includes(target.name)) form.elements.goal.value = "budget";
    choose(form);
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  choose(form);
}

function showBoard(chosen) {
  all(".tabs button").forEach((button, index) => {
    button.setAttribute("aria-pressed", button === chosen);
    all(".board")[index].hidden = button !== chosen;
  });
}
onClick(".tabs button", showBoard);

onClick("[data-budget]", (button) => {
  const { budget } = button.closest(".verdict").querySelector("form").elements;
  budget.value = button.dataset.budget;
  budget.dispatchEvent(new Event("input", { bubbles: true }));
});
