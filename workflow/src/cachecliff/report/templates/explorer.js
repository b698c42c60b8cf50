// Each readout is looked up in a grid that Python computed. More capacity never makes a figure worse, so the
// figure for a typed size lies between those of the stops on either side.
for (const form of document.querySelectorAll(".explorer")) {
  const sliders = [...form.querySelectorAll(".slider")].map((box) => {
    const sizes = JSON.parse(box.dataset.sizes);
    const stops = JSON.parse(box.dataset.stops).map((label, at) => ({ label, size: sizes[at], low: at, high: at }));
    const [range, typed] = ["range", "number"].map((type) => box.querySelector(`[type="${type}"]`));
    typed?.addEventListener("input", () => {
      if (!(typed.valueAsNumber >= 0)) return;
      const last = sizes.length - 1;
      const price = JSON.parse(box.dataset.price);
      // Past its last stop a tier holds everything, and only its cost grows.
      const size = price === null ? Math.min(typed.valueAsNumber, sizes[last]) : typed.valueAsNumber;
      const above = sizes.findIndex((other) => other >= size);
      const [low, high] = above < 0 ? [last, last] : [above - 1, above];
      const offered = stops.filter((stop) => !stop.typed);
      if (!sizes.includes(size)) offered.push({ label: `${size.toLocaleString("en")} GB`, size, low, high, typed: true });
      stops.splice(0, Infinity, ...offered.sort((a, b) => a.size - b.size));
      range.max = stops.length - 1;
      range.value = stops.findIndex((stop) => stop.size === size);
    });
    range.addEventListener("input", () => typed && (typed.value = ""));
    return { box, range, stop: () => stops[range.value], price: JSON.parse(box.dataset.price) };
  });
  const readouts = [...form.querySelectorAll("[data-values]")].map((cell) => [cell, JSON.parse(cell.dataset.values)]);
  const show = () => {
    for (const { box, range, stop } of sliders) {
      box.querySelector("output").textContent = stop().label;
      range.setAttribute("aria-valuetext", stop().label);
    }
    for (const [cell, values] of readouts) {
      const [low, high] = ["low", "high"].map((end) => sliders.reduce((grid, one) => grid[one.stop()[end]], values));
      cell.textContent = low === high ? low : cell.dataset.unsure || `${low} to ${high}`;
    }
    const cost = sliders.reduce((sum, one) => sum + (one.price ?? 0) * one.stop().size, 0);
    for (const cell of form.querySelectorAll(".cost")) cell.textContent = Math.round(cost).toLocaleString("en");
  };
  form.addEventListener("input", show);
  form.addEventListener("submit", (event) => event.preventDefault());
  show();
}
