// Each figure is looked up in a grid that Python computed. A typed size lies between the stops on either side of it.
{
  const form = document.querySelector(".explorer");
  const { tiers, options } = JSON.parse(form.dataset.grid);
  const controls = [...form.querySelectorAll(".capacity")].map((box, depth) => {
    const [typed, range] = box.querySelectorAll("input");
    const { sizes, labels } = tiers[depth];
    range.addEventListener("input", () => (typed.value = labels[range.value]));
    return () => {
      const size = typedValue(typed);
      if (size === null) return null;
      // Past its last stop a tier holds everything, and only its cost grows.
      const above = sizes.findIndex((stop) => stop >= size);
      const high = above < 0 ? sizes.length - 1 : above;
      const low = above < 0 || sizes[high] === size ? high : high - 1;
      range.value = low;
      range.setAttribute("aria-valuetext", typed.value);
      return { size, low, high, exact: sizes[high] === size };
    };
  });
  const show = () => {
    const chosen = controls.map((read) => read());
    const known = !chosen.includes(null);
    const [low, high] = ["low", "high"].map(
      (end) => known && options[chosen.reduce((index, one, depth) => index * tiers[depth].sizes.length + one[end], 0)],
    );
    for (const cell of form.querySelectorAll("[data-figure]")) {
      const [from, to] = [low, high].map((one) => (known ? one.figures[cell.dataset.figure] : "–"));
      cell.textContent = from === to ? from : cell.dataset.figure === "Target" ? "too close to call" : `${from} to ${to}`;
    }
    for (const cell of form.querySelectorAll(".cost")) {
      const cost = known && chosen.reduce((sum, one, depth) => sum + tiers[depth].price * one.size, 0);
      cell.textContent = known ? Math.round(cost).toLocaleString("en") : "–";
    }
    form.querySelector("output").textContent = !known ? ""
      : chosen.every((one) => one.exact) ? low.words
      : low === high ? `The figures are those for ${low.name}, the most that was tried.`
      : `The figures are those for ${low.name} and for ${high.name}, on either side of what you typed.`;
  };
  form.addEventListener("input", show);
  show();
}
