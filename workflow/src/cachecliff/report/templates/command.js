// Typed quantities, read by the rules of cachecliff/units.py, whose pattern and units the page is given.
const quantities = {{ quantities | tojson }};
function readQuantity(kind, typed) {
  const { scales, example } = quantities[kind];
  const refuse = (cause) => { throw new Error(`“${typed}” ${cause}. Write it like ${example}.`); };
  const [, sign, digits, exponent, rest] = new RegExp(`^(?:${quantities.pattern})$`, "is").exec(typed.trim()) ?? refuse("is not a quantity");
  if (sign && sign !== "+") refuse("is negative");
  if (rest.startsWith(",")) refuse("has a decimal comma");
  const number = Number(digits.replace(/[,_]/g, "") + (exponent ?? ""));
  if (number > quantities.largest) refuse("is too large");
  const unit = rest.replace(/ /g, "").replace(kind === "count" ? /tokens?$/ : /$/, "");
  if (kind === "size" && /^[KMGTP]i?b$/.test(unit)) refuse("is in bits");
  if (!number && !unit) return 0;
  if (!Object.hasOwn(scales, unit.toLowerCase())) refuse(unit ? "has a unit that is unknown or ambiguous" : "has no unit");
  const exact = number * scales[unit.toLowerCase()];
  const whole = Math.abs(exact - Math.round(exact)) <= 1e-9 * exact && !/^\d+\.\d*$/.test(typed.trim());
  return kind === "count" && !whole ? refuse("is not a whole number") : Math.round(exact);
}

// The value of a text field, or null with a message beneath it.
function typedValue(input) {
  const message = document.getElementById(input.getAttribute("aria-describedby"));
  let value = null;
  try {
    value = readQuantity(input.dataset.kind, input.value);
    message.textContent = "";
  } catch (error) {
    message.textContent = error.message;
  }
  input.setAttribute("aria-invalid", value === null);
  return value;
}

document.addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("change", ({ target }) => {
  if (target.name !== "pick") return;
  for (const card of document.querySelectorAll(".card")) card.hidden = card.dataset.for !== target.id;
});
document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copy")) return;
  const code = target.parentElement.querySelector("code");
  getSelection().selectAllChildren(code);
  target.textContent = await navigator.clipboard.writeText(code.textContent).then(() => "Copied", () => "Selected");
});
