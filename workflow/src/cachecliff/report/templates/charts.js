// Draws each chart that report/charts.py described. Colours come from the page's style, so they follow its theme.
(async () => {
  const packed = Uint8Array.from(atob(document.getElementById("plotly").textContent), (one) => one.charCodeAt(0));
  const source = new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip")));
  document.head.append(Object.assign(document.createElement("script"), { textContent: await source.text() }));

  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  // plotly reads tags and entities in a label, and a user's text must stay text.
  const text = (words) => words.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
  const wrapped = (words) => words.replace(/(.{28,}?) /g, "$1\n").split("\n").map(text).join("<br>");

  // How far along its axis a value lies, from 0 to 1.
  const along = ({ log, ends }, value) => {
    const [low, high, at] = [...ends, value].map(log ? Math.log10 : Number);
    return (at - low) / (high - low);
  };
  // Ticks are left out where their labels would touch.
  const axis = (scale, widthPx = Infinity) => {
    const { label, log, ends, ticks, words } = scale;
    const gapPx = widthPx * Math.min(...ticks.slice(1).map((tick, at) => along(scale, tick) - along(scale, ticks[at])));
    const every = Math.max(1, Math.ceil((7.5 * (1 + Math.max(...words.map((one) => one.length)))) / gapPx));
    const kept = (all) => all.filter((_, at) => at % every === 0);
    return {
      title: { text: text(label), standoff: 8 }, type: log ? "log" : "linear", range: log ? ends.map(Math.log10) : ends,
      tickvals: kept(ticks), ticktext: kept(words).map(text), tickangle: 0, ticklabelstandoff: 4,
      gridcolor: colour("line"), zeroline: false, fixedrange: true,
    };
  };
  // A column reaches to the next one, but not across a pause.
  const widths = (x) => {
    const gaps = x.slice(1).map((next, at) => next - x[at]);
    const usual = gaps.toSorted((a, b) => a - b)[gaps.length >> 1] ?? 1;
    return x.map((_, at) => 0.94 * Math.min(gaps[at] ?? usual, 1.5 * usual));
  };
  const trace = ({ name, kind, x, y, ranges, words, picks, ...one }) => {
    const color = colour(one.colour);
    const dots = kind === "points" || kind === "rings";
    const reach = (end) => ranges.map((ends, at) => Math.abs(ends[end] - y[at]));
    return {
      name: text(name), x, y, ...(kind === "stack" && { offset: 0, width: widths(x) }), customdata: picks, hovertext: words.map(wrapped), hoverinfo: "text",
      type: kind === "stack" ? "bar" : "scatter", mode: dots ? "markers" : x.length < 20 ? "lines+markers" : "lines",
      line: { color, width: 2, dash: kind === "dashed" ? "dash" : "solid" },
      marker: kind === "stack" ? { color } : {
        color, size: !dots ? 5 : x.length > 60 ? 5 : 11, symbol: kind === "rings" ? "circle-open" : "circle",
        line: { color, width: kind === "rings" ? 2 : 0 },
      },
      error_y: { visible: ranges.length > 0, symmetric: false, array: reach(1), arrayminus: reach(0), color, thickness: 1.2 },
    };
  };
  const shape = ({ x, y, x_end: end }) => ({
    ...(y === null ? { x0: x, x1: end ?? x, y0: 0, y1: 1, yref: "paper" } : { y0: y, y1: y, x0: 0, x1: 1, xref: "paper" }),
    ...(end === null ? { type: "line", line: { color: colour("ink"), width: 1.2, dash: "dot" } }
      : { type: "rect", layer: "below", fillcolor: `${colour("amber")}33`, line: { width: 0 } }),
  });
  // Each upright line is named on a row of its own above the chart, where no data lies.
  const flags = ({ x: scale, flagged, row_px: rowPx }) => flagged.map(({ label, x }, at) => ({
    text: text(label), font: { color: colour("ink") }, xref: "paper", x: along(scale, x), yref: "paper", y: 1,
    xanchor: along(scale, x) > 0.6 ? "right" : "left", ax: 0, ay: rowPx * (at + 0.3 - flagged.length),
    arrowhead: 0, arrowwidth: 1, arrowcolor: colour("ink"), borderpad: 0,
  }));

  const charts = [...document.querySelectorAll(".chart")].map((box) => [box, JSON.parse(box.dataset.chart)]);
  const draw = () => Promise.all(charts.map(([box, chart]) => Plotly.react(box, chart.series.map(trace), {
    xaxis: axis(chart.x, box.clientWidth - 102), yaxis: axis(chart.y), shapes: chart.marks.map(shape), annotations: flags(chart),
    barmode: "stack", hovermode: "closest", hoverdistance: 60, dragmode: false, showlegend: false,
    margin: { l: 80, r: 22, t: 8 + chart.row_px * chart.flagged.length, b: 50 }, paper_bgcolor: "#0000", plot_bgcolor: "#0000",
    font: { family: "system-ui, sans-serif", size: 12, color: colour("soft") },
    hoverlabel: { bgcolor: colour("panel"), font: { color: colour("ink") }, align: "left" },
  }, { displayModeBar: false, responsive: true })));
  await draw();
  matchMedia("screen and (prefers-color-scheme: dark)").addEventListener("change", draw);

  const pick = (id) => {
    if (typeof id !== "string") return;
    document.getElementById(id).click();
    document.querySelector(`[data-for="${id}"]`).scrollIntoView({ block: "nearest" });
  };
  for (const [box, { series }] of charts) {
    box.on("plotly_click", ({ points }) => pick(points[0].customdata));
    // Left and right go along a series, up and down change it, and Enter picks the point.
    let [curve, point] = [0, 0];
    const said = box.nextElementSibling;
    const show = () => {
      point = Math.max(0, Math.min(point, series[curve].x.length - 1));
      said.textContent = series[curve].words[point];
      Plotly.Fx.hover(box, [{ curveNumber: curve, pointNumber: point }]);
    };
    box.addEventListener("focus", () => box.matches(":focus-visible") && show());
    box.addEventListener("blur", () => { said.textContent = ""; Plotly.Fx.unhover(box); });
    box.addEventListener("keydown", (event) => {
      if (event.key === "Enter") pick(series[curve].picks[point]);
      const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
      if (!move) return;
      event.preventDefault();
      [curve, point] = [(curve + move[0] + series.length) % series.length, point + move[1]];
      show();
    });
  }
  document.body.classList.add("drawn");
})();
