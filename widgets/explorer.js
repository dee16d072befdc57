// Draws the Explorer. Python owns the bins and their counts; this side owns only the brushes.

const SVG = "http://www.w3.org/2000/svg";
const HISTOGRAM_KEYS = "Arrow keys move the brush, with Shift they resize it, and Escape clears it";

/** An element named like "div.card.wide". A string child is always text. */
function tag(name, attributes = {}, ...children) {
  const [kind, ...classes] = name.split(".");
  const isSvg = ["svg", "path", "rect"].includes(kind);
  const element = isSvg ? document.createElementNS(SVG, kind) : document.createElement(kind);
  element.classList.add(...classes.map((each) => `gk-${each}`));
  element.append(...children);
  return assign(element, attributes);
}

function assign(element, attributes) {
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  return element;
}

const number = (count) => count.toLocaleString("en-US");
const percent = (share) => `${100 * share}%`;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const span = (a, b) => Array.from({ length: Math.abs(a - b) + 1 }, (_, at) => Math.min(a, b) + at);
const highest = (counts) => counts.reduce((a, b) => Math.max(a, b), 1);

function duration(seconds) {
  return seconds < 0.9995 ? `${Number((1e3 * seconds).toPrecision(3))} ms` : `${seconds.toFixed(2)} s`;
}

/** The bin under the pointer in each direction, counted from the bottom left. */
function binsAt(event, element, sizes) {
  const box = element.getBoundingClientRect();
  const shares = [(event.clientX - box.left) / box.width, (box.bottom - event.clientY) / box.height];
  return sizes.map((size, axis) => clamp(Math.floor(shares[axis] * size), 0, size - 1));
}

/** A drag draws a brush, or moves the one that it starts in. A click picks one bin, or clears. */
function brushable(element, sizes, read, write) {
  let drag = null;
  element.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    const from = binsAt(event, element, sizes);
    const before = read();
    const isInside = before.every((brush, axis) => brush?.includes(from[axis]));
    drag = { from, before, isInside, hasMoved: false };
    element.setPointerCapture(event.pointerId);
  });
  element.addEventListener("pointermove", (event) => {
    if (!drag) return;
    const to = binsAt(event, element, sizes);
    drag.hasMoved ||= to.some((bin, axis) => bin !== drag.from[axis]);
    if (!drag.hasMoved) return;
    const moved = (axis) => shifted(drag.before[axis], to[axis] - drag.from[axis], sizes[axis]);
    write(to.map((bin, axis) => (drag.isInside ? moved(axis) : span(drag.from[axis], bin))));
  });
  element.addEventListener("pointerup", () => {
    if (drag && !drag.hasMoved) write(drag.from.map((bin) => (drag.before.some(Boolean) ? null : [bin])));
  });
  element.addEventListener("lostpointercapture", () => {
    drag = null;
  });
}

function shifted(brush, by, size) {
  const step = clamp(by, -brush[0], size - 1 - brush.at(-1));
  return brush.map((bin) => bin + step);
}

/** The brush after a key, or undefined if the key means nothing here. */
function keyed(event, brush, size) {
  const step = { ArrowLeft: -1, ArrowRight: 1, Home: -size, End: size }[event.key];
  if (event.key === "Escape" && brush) return null;
  if (step === undefined) return undefined;
  if (!brush) return [["ArrowRight", "Home"].includes(event.key) ? 0 : size - 1];
  return event.shiftKey ? span(brush[0], clamp(brush.at(-1) + step, brush[0], size - 1)) : shifted(brush, step, size);
}

function describe({ labels, starts, discrete }, brush) {
  const [first, last] = [brush[0], brush.at(-1)];
  if (first === last) return labels[first];
  if (last === labels.length - 1) return first ? `${starts[first]} and above` : "any value";
  if (first === 0) return `under ${starts[last + 1]}`;
  return discrete ? `${starts[first]} to ${starts[last]}` : `${starts[first]} to under ${starts[last + 1]}`;
}

function ticks(chart, side) {
  const place = (at) => `${side}:${percent(at / chart.labels.length)}`;
  return tag(`div.ticks.${side}`, {}, ...chart.ticks.map(([at, text]) => tag("span", { style: place(at) }, text)));
}

function figure(title, note, ...body) {
  const caption = tag("div.caption", {}, tag("b", { title }, title), note);
  return tag("div.chart", { role: "group", "aria-label": title }, caption, ...body);
}

const missing = (counts) => (counts.at(-1) ? `${number(counts.at(-1))} missing` : "");

function outline(counts, isDrawn = () => true) {
  const top = highest(counts);
  // However few rows a bin has, it stays visible.
  const bar = (count, at) => `M${at + 0.06} 1v${-Math.max(count / top, 0.012)}h0.88V1z`;
  return counts.map((count, at) => (count && isDrawn(at) ? bar(count, at) : "")).join("");
}

function histogram(chart, at, brushes) {
  const size = chart.labels.length;
  const [band, outside, inside] = [tag("rect.band", { height: 1 }), tag("path.outside"), tag("path.inside")];
  const svg = tag("svg", { viewBox: `0 0 ${size} 1`, preserveAspectRatio: "none" }, band, outside, inside);
  const slider = { role: "slider", tabindex: 0, "aria-label": chart.name, "aria-description": HISTOGRAM_KEYS };
  const plot = tag("div.plot", { ...slider, "aria-valuemin": 0, "aria-valuemax": size - 1 }, svg);
  const note = tag("span.note");
  let bars = [];
  brushable(
    plot,
    [size],
    () => [brushes.get(at)],
    ([brush]) => brushes.set([at, brush]),
  );
  plot.addEventListener("pointermove", (event) => {
    const [bin] = binsAt(event, plot, [size]);
    plot.title = `${chart.labels[bin]}: ${number(bars[bin])} rows`;
  });
  plot.addEventListener("keydown", (event) => {
    const brush = keyed(event, brushes.get(at), size);
    if (brush === undefined) return;
    event.preventDefault();
    event.stopPropagation();
    brushes.set([at, brush]);
  });
  function draw({ counts }) {
    const brush = brushes.get(at);
    bars = counts[at].slice(0, -1);
    assign(outside, { d: outline(bars) });
    assign(inside, { d: outline(bars, (bin) => brush?.includes(bin) ?? true) });
    assign(band, { x: brush?.[0] ?? 0, width: brush?.length ?? 0 });
    note.textContent = brush ? describe(chart, brush) : missing(counts[at]);
    note.classList.toggle("gk-active", Boolean(brush));
    assign(plot, { "aria-valuenow": brush?.[0] ?? 0, "aria-valuetext": brush ? note.textContent : "no brush" });
  }
  return { element: figure(chart.name, note, plot, ticks(chart, "left")), draw };
}

function barChart(chart, at, brushes) {
  const note = tag("span.note");
  const rows = chart.labels.map((label, bin) => {
    const [fill, count] = [tag("span.fill"), tag("span.count")];
    const parts = [tag("span.label", {}, label), tag("span.track", {}, fill), count];
    const button = tag("button.bar", { type: "button", title: label }, ...parts);
    button.addEventListener("click", () => {
      const chosen = new Set(brushes.get(at));
      if (!chosen.delete(bin)) chosen.add(bin);
      brushes.set([at, chosen.size ? [...chosen].sort((a, b) => a - b) : null]);
    });
    return { button, fill, count };
  });
  function draw({ counts }) {
    const [brush, top] = [brushes.get(at), highest(counts[at].slice(0, -1))];
    rows.forEach(({ button, fill, count }, bin) => {
      assign(button, { "aria-pressed": Boolean(brush?.includes(bin)) });
      button.classList.toggle("gk-unchosen", Boolean(brush && !brush.includes(bin)));
      fill.style.width = percent(counts[at][bin] / top);
      count.textContent = number(counts[at][bin]);
    });
    note.textContent = brush ? `${brush.length} chosen` : missing(counts[at]);
    note.classList.toggle("gk-active", Boolean(brush));
  }
  return { element: figure(chart.name, note, tag("div.bars", {}, ...rows.map((row) => row.button))), draw };
}

function densityView(charts, pair, brushes) {
  const [x, y] = pair.map((at) => charts[at]);
  const [width, height] = [x.labels.length, y.labels.length];
  const title = `${y.name} against ${x.name}`;
  const [canvas, frame] = [tag("canvas", { width, height, role: "img", "aria-label": title }), tag("div.frame")];
  const plot = tag("div.plot", {}, canvas, frame);
  brushable(
    plot,
    [width, height],
    () => pair.map(brushes.get),
    (chosen) => brushes.set(...pair.map((at, axis) => [at, chosen[axis]])),
  );
  function draw({ density }) {
    // Only the opacity varies, so one colour suits both themes.
    const [context, top] = [canvas.getContext("2d"), Math.log1p(highest(density.flat()))];
    context.clearRect(0, 0, width, height);
    density.forEach((counts, column) => {
      counts.forEach((count, row) => {
        context.fillStyle = `rgb(47 129 247 / ${count && 0.08 + 0.92 * (Math.log1p(count) / top) ** 2})`;
        context.fillRect(column, height - 1 - row, 1, 1);
      });
    });
    const [across, up] = [brushes.get(pair[0]) ?? span(0, width - 1), brushes.get(pair[1]) ?? span(0, height - 1)];
    frame.hidden = !pair.some(brushes.get);
    Object.assign(frame.style, {
      left: percent(across[0] / width),
      width: percent(across.length / width),
      bottom: percent(up[0] / height),
      height: percent(up.length / height),
    });
  }
  const style = `--gk-digits:${highest(y.ticks.map(([, text]) => text.length))}`;
  const body = tag("div.density", { style }, ticks(y, "bottom"), plot, tag("span"), ticks(x, "left"));
  return { element: figure(title, tag("span.note", {}, "log scale"), body), draw };
}

function render({ model, el }) {
  const { charts, density, rows } = model.get("views");
  // While one update is under way, the widget model keeps only the newest brushes to send next.
  const brushes = {
    get: (at) => model.get("brushes")[at],
    set(...changes) {
      const changed = changes.reduce((all, [at, brush]) => all.with(at, brush), model.get("brushes"));
      model.set("brushes", changed);
      model.save_changes();
    },
  };
  const views = charts.map((chart, at) => (chart.kind === "bars" ? barChart : histogram)(chart, at, brushes));
  if (density.length) views.push(densityView(charts, density, brushes));

  const [selected, timing] = [tag("b.selected"), tag("span.note")];
  const problem = tag("div.warning", { role: "alert" });
  const clear = tag("button.button", { type: "button" }, "Clear");
  clear.addEventListener("click", () => brushes.set(...charts.map((_, at) => [at, null])));
  const count = tag("span", { role: "status" }, selected, ` of ${number(rows)} rows`);
  const grid = tag("div.charts", {}, ...views.map((view) => view.element));
  const card = tag("div.card.explorer", {}, tag("div.head", {}, count, timing, clear), problem, grid);
  // JupyterLab would otherwise take the arrow keys, and MathJax the dollar signs.
  el.append(tag("div", { class: "gk mathjax_ignore tex2jax_ignore", "data-lm-suppress-shortcuts": true }, card));

  function draw() {
    const result = model.get("result");
    selected.textContent = number(result.selected);
    timing.textContent = `${duration(result.seconds)} on ${result.device}`;
    problem.textContent = result.error ?? result.fallbacks.map((reason) => `Fallback to Polars: ${reason}`).join("\n");
    for (const view of views) view.draw(result);
  }
  model.on("change:result", draw);
  model.on("change:brushes", draw);
  draw();
  return () => {
    model.off("change:result", draw);
    model.off("change:brushes", draw);
  };
}

export default { render };
