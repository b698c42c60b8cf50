// Each curve comes as its corners, with straight lines between them, so any capacity can be read off it.
{
  const form = document.querySelector(".capacities");
  const { block_tokens: blockTokens, engine, flat } = JSON.parse(form.dataset.curves);
  const hitsAt = ({ blocks, hits }, capacity) => {
    const next = blocks.findIndex((corner) => corner > capacity);
    if (next < 0) return hits.at(-1);
    const slope = (hits[next] - hits[next - 1]) / (blocks[next] - blocks[next - 1]);
    return hits[next - 1] + slope * (capacity - blocks[next - 1]);
  };
  // A slider counts doublings of one block, and its left end is no cache at all.
  const sizes = [...form.querySelectorAll(".capacity")].map((box) => {
    const [typed, range] = box.querySelectorAll("input");
    range.addEventListener("input", () => {
      typed.value = (range.value < 0 ? 0 : Math.round(2 ** range.value) * blockTokens).toLocaleString("en");
    });
    const follow = () => (range.value = Math.max(Math.log2(typedValue(typed) / blockTokens || 0), -1));
    typed.addEventListener("input", follow);
    follow();
    return () => {
      const tokens = typedValue(typed) ?? NaN;
      range.setAttribute("aria-valuetext", `${typed.value} tokens`);
      return Math.floor(tokens / blockTokens);
    };
  });
  const show = () => {
    const [gpu, tier] = sizes.map((blocks) => blocks());
    const rate = (curve, blocks) => `${((100 * hitsAt(curve, blocks)) / curve.total).toFixed(2)}%`;
    const points = (curve) => ((100 * (curve.hits.at(-1) - hitsAt(curve, gpu))) / curve.total).toFixed(3);
    const values = [rate(engine, gpu), rate(engine, gpu + tier), points(engine), rate(flat, gpu), points(flat)];
    form.querySelectorAll("dd").forEach((cell, at) => (cell.textContent = Number.isNaN(gpu + tier) ? "–" : values[at]));
  };
  form.addEventListener("input", show);
  show();
}
