// Renders the page of `seqmnist probe --html` from the JSON data that html.py embeds. Heatmaps are
// drawn once. A change of step only moves the cursor and redraws the toolbar's panels.
"use strict";

const SENSITIVITY = -1; // the signal index that selects the input sensitivity
const MAX_UINT16 = 65535;
const COLORMAP_SIZE = 256;
const CHART_PADDING = 4; // CSS pixels above and below the curves
const COLOR_BAND_FRACTION = 0.2; // of the feature panel's height
const COMPACT_PREDICTION_COUNT = 4; // rows of the prediction panel in a small viewport
const PLAYBACK_DURATION_MS = 8000;
const MIN_FRAME_MS = 20;
const MAX_FRAME_MS = 300;

// The keys that keep their default action while a control has the focus, by the control's type.
const NATIVE_KEYS = {
  "select-one": ["ArrowUp", "ArrowDown", " "],
  number: ["ArrowUp", "ArrowDown"],
  checkbox: [" "],
  submit: [" "],
};

const SEQUENTIAL_COLORMAP = createColormap(["#f7fbf4", "#bfe5cd", "#58b5bd", "#1f6fa8", "#142a63"]);
const DIVERGING_COLORMAP = createColormap(["#134b87", "#6aaad0", "#f8f8f6", "#f0a071", "#a82a1c"]);
const SENSITIVITY_COLORMAP = createColormap(["#fffaf0", "#fdd49e", "#f4803f", "#b3261e"]);

const data = JSON.parse(getElement("data").textContent);
const stepCount = data.stepCount;
const signals = data.signals.map(decodeSignal);
const selection = { stepIndex: data.stepIndex, signalIndex: SENSITIVITY, unitIndex: 0 };
const resizeCallbacks = [];
const unitMarker = Object.assign(document.createElement("div"), { id: "unit-marker" });
let playbackTimer = null;

// Numbers

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

// Math.max(...values) overflows the call stack for long arrays.
function findMax(values) {
  return values.reduce((a, b) => Math.max(a, b), -Infinity);
}

function findMin(values) {
  return values.reduce((a, b) => Math.min(a, b), Infinity);
}

function formatNumber(value) {
  if (value === null) return "not finite";
  return String(Number(value.toPrecision(3))).replace("-", "−");
}

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function formatRange(range) {
  return range.map(formatNumber).join(" to ");
}

function formatPowerOfTen(exponent) {
  return formatNumber(10 ** exponent);
}

/** Returns `signal` with a method getValue(stepIndex, unitIndex) that dequantizes one value. */
function decodeSignal(signal) {
  const binary = atob(signal.quantizedValues);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) {
    bytes[index] = binary.charCodeAt(index);
  }
  const quantized = new Uint16Array(bytes.buffer);
  const scale = (signal.max - signal.min) / MAX_UINT16;
  const getValue = (stepIndex, unitIndex) =>
    signal.min + scale * quantized[stepIndex * signal.width + unitIndex];
  return { ...signal, getValue };
}

// Colors, as [red, green, blue] arrays

function parseHexColor(text) {
  return [1, 3, 5].map((offset) => parseInt(text.slice(offset, offset + 2), 16));
}

function mixColors(start, end, fraction) {
  return start.map((value, channel) => value + fraction * (end[channel] - value));
}

function formatColor(color) {
  return `rgb(${color})`;
}

/** Returns a colormap whose getColor(fraction) interpolates between the hex colors in `stops`. */
function createColormap(stops) {
  const stopColors = stops.map(parseHexColor);
  const colors = Array.from({ length: COLORMAP_SIZE }, (_, index) => {
    const position = (index / COLORMAP_SIZE) * (stops.length - 1);
    const left = Math.floor(position);
    return mixColors(stopColors[left], stopColors[left + 1], position - left).map(Math.round);
  });
  const getColor = (fraction) => colors[Math.round((COLORMAP_SIZE - 1) * clamp(fraction, 0, 1))];
  return { stops, getColor };
}

function getColormap(signal) {
  return signal.colorRange[0] < 0 ? DIVERGING_COLORMAP : SEQUENTIAL_COLORMAP;
}

function getSignalColor(signal, value, [low, high] = signal.colorRange) {
  return getColormap(signal).getColor((value - low) / (high - low));
}

/** Returns each step's color and a caption. The selected unit is scaled to its own range. */
function computeStepColors() {
  if (selection.signalIndex === SENSITIVITY) {
    const colors = data.sensitivity.map(SENSITIVITY_COLORMAP.getColor);
    return { colors, caption: "sensitivity" };
  }
  const signal = signals[selection.signalIndex];
  const values = Array.from({ length: stepCount }, (_, stepIndex) =>
    signal.getValue(stepIndex, selection.unitIndex),
  );
  const limit = Number(findMax(values.map(Math.abs)).toPrecision(2)) || 1;
  const range = [signal.colorRange[0] < 0 ? -limit : 0, limit];
  return {
    colors: values.map((value) => getSignalColor(signal, value, range)),
    caption: `unit ${signal.unitNumbers[selection.unitIndex]}, ${formatRange(range)}`,
  };
}

// DOM and canvas

function getElement(id) {
  return document.getElementById(id);
}

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

/** Resizes `canvas`, and fills it with getPixelColor(index) for each row-major pixel index. */
function drawPixels(canvas, width, height, getPixelColor) {
  canvas.width = width;
  canvas.height = height;
  const image = new ImageData(width, height);
  const bytes = image.data.fill(255);
  for (let index = 0; index < width * height; index++) {
    const color = getPixelColor(index);
    bytes[4 * index] = color[0];
    bytes[4 * index + 1] = color[1];
    bytes[4 * index + 2] = color[2];
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
}

/** Clears `canvas` at the device's resolution. Returns its context and size, in CSS pixels. */
function resetCanvas(canvas) {
  const width = canvas.clientWidth;
  const height = canvas.clientHeight;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  return { context, width, height };
}

/** Returns the center of a step as a fraction of the time axis. */
function getStepPosition(stepIndex, axisLength = stepCount) {
  return (stepIndex + 0.5) / axisLength;
}

/** Draws each {values, color} in `curves`, the first on top. A null value interrupts its curve. */
function drawCurves({ context, width, height }, curves, [low, high]) {
  context.lineWidth = 1.5;
  context.lineJoin = "round";
  context.lineCap = "round";
  for (const { values, color } of curves.toReversed()) {
    context.strokeStyle = color;
    context.beginPath();
    values.forEach((value, stepIndex) => {
      if (value === null) return;
      const fraction = (value - low) / (high - low || 1);
      const x = getStepPosition(stepIndex, values.length) * width;
      const y = height - CHART_PADDING - fraction * (height - 2 * CHART_PADDING);
      if (stepIndex === 0 || values[stepIndex - 1] === null) context.moveTo(x, y);
      context.lineTo(x, y);
    });
    context.stroke();
  }
}

function computeValueRange(curves) {
  const values = curves.flatMap((curve) => curve.values).filter((value) => value !== null);
  return values.length ? [findMin(values), findMax(values)] : [0, 0];
}

/** Returns the base-10 logarithms of `curves`, and the integer exponents that enclose them. */
function convertToLogScale(curves) {
  const logCurves = curves.map((curve) => ({
    ...curve,
    values: curve.values.map((value) => (value ? Math.log10(value) : null)),
  }));
  const [low, high] = computeValueRange(logCurves);
  return { logCurves, exponents: [Math.floor(low), Math.floor(high) + 1] };
}

function appendLegend(parent, curves) {
  for (const { name, color } of curves.filter((curve) => curve.name)) {
    const entry = appendElement(parent, "span", { className: "legend-entry" });
    appendElement(entry, "span", { textContent: "●\u00a0" }).style.color = color;
    entry.append(name);
  }
}

/** Shows the gradient norms of several models. Their lengths may differ from the timeline's. */
function createGradientComparison({ curves, axisLabels }) {
  const section = getElement("gradient-comparison");
  const { logCurves, exponents } = convertToLogScale(curves);
  section.hidden = false;
  appendLegend(getElement("comparison-legend"), curves);
  for (const textContent of axisLabels) {
    appendElement(getElement("comparison-x-axis"), "span", { textContent });
  }
  for (const textContent of exponents.map(formatPowerOfTen)) {
    appendElement(getElement("comparison-y-axis"), "span", { textContent });
  }
  const canvas = section.querySelector("canvas");
  resizeCallbacks.push(() => drawCurves(resetCanvas(canvas), logCurves, exponents));
}

// The timeline: rows of charts and heatmaps on one time axis

/** Appends a row. If `signalIndex` is given, a click also selects the unit under the pointer. */
function addTimelineRow(title, subtitle, signalIndex = null) {
  const row = appendElement(getElement("timeline"), "div", { className: "timeline-row" });
  const label = appendElement(row, "div", { className: "row-label", textContent: title });
  appendElement(label, "small", { textContent: subtitle });
  const track = appendElement(row, "div", { className: "track" });
  const ariaLabel = `${title}, at each step`;
  const canvas = appendElement(track, "canvas", { role: "img", ariaLabel });
  const getStepIndex = (event) => Math.floor((event.offsetX / track.clientWidth) * stepCount);
  track.onpointerdown = (event) => {
    track.setPointerCapture(event.pointerId);
    if (signalIndex !== null) {
      const units = getUnitOrder(signals[signalIndex]);
      const rowIndex = Math.floor((event.offsetY / track.clientHeight) * units.length);
      selectUnit(signalIndex, units[clamp(rowIndex, 0, units.length - 1)]);
    }
    selectStep(getStepIndex(event));
  };
  track.onpointermove = (event) => {
    if (track.hasPointerCapture(event.pointerId)) selectStep(getStepIndex(event));
  };
  return { row, label, track, canvas };
}

/** Appends a line chart of `curves`, and returns its track element. */
function addChart(title, subtitle, curves, range = computeValueRange(curves)) {
  const { label, track, canvas } = addTimelineRow(title, subtitle);
  appendLegend(appendElement(label, "small"), curves);
  resizeCallbacks.push(() => drawCurves(resetCanvas(canvas), curves, range));
  return track;
}

function addGradientChart() {
  const { logCurves, exponents } = convertToLogScale(data.gradientCurves);
  const subtitle = `${exponents.map(formatPowerOfTen).join(" to ")}, log scale`;
  addChart("Gradient norm", subtitle, logCurves, exponents);
}

/** Returns the unit index of each row of the heatmap of `signal`, from the top. */
function getUnitOrder(signal) {
  return getElement("sort-units").checked ? signal.unitOrder : [...signal.unitOrder.keys()];
}

function drawHeatmap(signal) {
  const units = getUnitOrder(signal);
  drawPixels(signal.elements.canvas, stepCount, signal.width, (index) => {
    const value = signal.getValue(index % stepCount, units[Math.floor(index / stepCount)]);
    return getSignalColor(signal, value);
  });
}

function addHeatmap(signal, signalIndex) {
  if (signal.layer !== signals[signalIndex - 1]?.layer) {
    appendElement(getElement("timeline"), "h2", { textContent: signal.layer });
  }
  const samplePrefix = signal.width < signal.totalWidth ? `${signal.width} of ` : "";
  const subtitle = signal.width === 1 ? "1 unit" : `${samplePrefix}${signal.totalWidth} units`;
  signal.elements = addTimelineRow(signal.name, subtitle, signalIndex);
  const { label, canvas } = signal.elements;
  const colorbar = appendElement(label, "div", { className: "colorbar" });
  colorbar.style.background = `linear-gradient(90deg, ${getColormap(signal).stops})`;
  appendElement(label, "small", { textContent: formatRange(signal.colorRange) });
  canvas.className = "heatmap";
  const optionText = `${signal.layer}: ${signal.name}`;
  appendElement(getElement("signal"), "option", { value: signalIndex, textContent: optionText });
  drawHeatmap(signal);
}

function createTimeline() {
  if (data.inputCurves) {
    addChart("Input", data.inputSubtitle, data.inputCurves).classList.add("thin");
  }
  addChart("Prediction", "", data.predictionCurves, data.isClassification ? [0, 1] : undefined);
  const sensitivityCurve = { values: data.sensitivity, color: "#b3261e" };
  addChart("Sensitivity", "|gradient × input|", [sensitivityCurve], [0, 1]).classList.add("thin");
  addGradientChart();
  signals.forEach(addHeatmap);
  getElement("timeline").append(getElement("cursor-overlay")); // last, to be drawn on top
}

// Input panels. updateStep() shows the selected step, and setColors(colors) colors each step.

/** Returns an SVG path along the pixel edges between the dark and light regions of an image. */
function traceOutline(pixels, width) {
  const intensities = pixels.map(([red, green, blue]) => red + green + blue);
  const threshold = (findMin(intensities) + findMax(intensities)) / 2;
  const isLight = intensities.map((intensity) => intensity > threshold);
  const segments = [];
  isLight.forEach((value, index) => {
    const x = index % width;
    const y = Math.floor(index / width);
    if (x > 0 && value !== isLight[index - 1]) segments.push(`M${x} ${y}v1`);
    if (y > 0 && value !== isLight[index - width]) segments.push(`M${x} ${y}h1`);
  });
  return segments.join("");
}

function createImagePanel({ width, height, pixels, stepIndices, sensitivity }) {
  getElement("panels").classList.add("image-input");
  getElement("images").hidden = false;
  getElement("input-caption").hidden = true;
  getElement("progress-caption").textContent = data.isBidirectional
    ? "read in both directions"
    : "gray: not yet read";

  // A black line with a white halo is visible on any color, and leaves the colors unchanged.
  const outline = getElement("outline");
  const pathData = traceOutline(pixels, width);
  outline.setAttribute("viewBox", `0 0 ${width} ${height}`);
  for (const path of outline.children) path.setAttribute("d", pathData);

  return {
    updateStep() {
      drawPixels(getElement("progress-image"), width, height, (index) => {
        const pixel = pixels[index];
        const stepOffset = stepIndices[index] - selection.stepIndex;
        if (stepOffset === 0) return mixColors(pixel, [255, 120, 40], 0.7);
        // At any step, a backward direction has read the steps after it.
        const isRead = data.isBidirectional || stepOffset < 0;
        return isRead ? pixel : mixColors(pixel, [120, 128, 145], 0.6);
      });
    },
    setColors(colors) {
      drawPixels(getElement("colored-image"), width, height, (index) =>
        selection.signalIndex === SENSITIVITY
          ? SENSITIVITY_COLORMAP.getColor(sensitivity[index])
          : colors[stepIndices[index]],
      );
    },
  };
}

function createTextPanel(tokens) {
  const panel = getElement("text");
  const hasWordTokens = tokens.some((token) => [...token].length > 1);
  panel.hidden = false;
  panel.classList.toggle("words", hasWordTokens);
  const spans = tokens.map((token, stepIndex) => {
    if (hasWordTokens && stepIndex > 0) panel.append(" ");
    const onclick = () => selectStep(stepIndex);
    return appendElement(panel, "span", { textContent: token, onclick });
  });
  return {
    updateStep() {
      const span = spans[selection.stepIndex];
      panel.querySelector(".current")?.classList.remove("current");
      span.classList.add("current");
      panel.scrollTop = span.offsetTop - panel.clientHeight / 2;
    },
    setColors(colors) {
      spans.forEach((span, stepIndex) => {
        const [red, green, blue] = colors[stepIndex];
        const luminance = 0.3 * red + 0.6 * green + 0.1 * blue;
        span.style.background = formatColor(colors[stepIndex]);
        span.style.color = luminance < 125 ? "white" : "";
      });
    },
  };
}

function createFeaturePanel(curves) {
  const canvas = getElement("input-chart");
  const range = computeValueRange(curves);
  let bandColors = [];
  canvas.hidden = false;
  function updateStep() {
    const { context, width, height } = resetCanvas(canvas);
    const chartHeight = (1 - COLOR_BAND_FRACTION) * height;
    bandColors.forEach((color, stepIndex) => {
      context.fillStyle = formatColor(color);
      context.fillRect((stepIndex / stepCount) * width, chartHeight, width / stepCount + 1, height);
    });
    drawCurves({ context, width, height: chartHeight }, curves, range);
    context.fillStyle = "#1d2433";
    context.fillRect(getStepPosition(selection.stepIndex) * width - 1, 0, 2, height);
  }
  resizeCallbacks.push(updateStep);
  return {
    updateStep,
    setColors(colors) {
      bandColors = colors;
    },
  };
}

function createInputPanel() {
  if (data.image) return createImagePanel(data.image);
  if (data.tokens) return createTextPanel(data.tokens);
  return createFeaturePanel(data.inputCurves);
}

function updatePredictionPanel() {
  const panel = getElement("prediction");
  const formatValue = data.isClassification ? formatPercent : formatNumber;
  const bars = data.predictionBars[selection.stepIndex];
  const rankedBars = data.isClassification ? bars.toSorted(([, a], [, b]) => b - a) : bars;
  panel.replaceChildren();
  for (const bar of bars) {
    const [label, value] = bar;
    const row = appendElement(panel, "div", { className: "prediction-row" });
    row.classList.toggle("low-rank", rankedBars.indexOf(bar) >= COMPACT_PREDICTION_COUNT);
    appendElement(row, "span", { className: "prediction-label", textContent: label });
    const track = appendElement(row, "div", { className: data.isClassification ? "bar" : "" });
    const fill = appendElement(track, "div");
    const curve = data.predictionCurves.find(({ name }) => name === label);
    fill.style.width = formatPercent(value);
    fill.style.background = curve?.color ?? "#9aa3b2";
    appendElement(row, "span", { className: "prediction-value", textContent: formatValue(value) });
  }
}

// Selection and event handlers

function updateReadout() {
  const { stepIndex, signalIndex, unitIndex } = selection;
  const signal = signals[signalIndex]; // undefined for SENSITIVITY
  const name = signal ? `Unit ${signal.unitNumbers[unitIndex]}` : "Sensitivity";
  getElement("selected-value-label").textContent = `${name} at step ${stepIndex + 1}:`;
  getElement("selected-value").textContent = signal
    ? formatNumber(signal.getValue(stepIndex, unitIndex))
    : `${Math.round(100 * data.sensitivity[stepIndex])}% of maximum`;
}

function selectStep(stepIndex) {
  selection.stepIndex = clamp(stepIndex, 0, stepCount - 1);
  getElement("step-slider").value = selection.stepIndex + 1;
  getElement("step").textContent = `${selection.stepIndex + 1} / ${stepCount}`;
  getElement("cursor").style.left = `${getStepPosition(selection.stepIndex) * 100}%`;
  updateReadout();
  inputPanel.updateStep();
  updatePredictionPanel();
}

function selectUnit(signalIndex, unitIndex) {
  const signal = signals[signalIndex]; // undefined for SENSITIVITY
  const unitCount = signal?.width ?? 1;
  selection.signalIndex = signalIndex;
  selection.unitIndex = clamp(unitIndex, 0, unitCount - 1);

  getElement("signal").value = signalIndex;
  getElement("unit-label").hidden = !signal;
  getElement("unit").value = signal?.unitNumbers[selection.unitIndex] ?? 1;
  getElement("unit").max = signal?.totalWidth ?? 1;
  for (const candidate of signals) {
    candidate.elements.row.classList.toggle("selected", candidate === signal);
  }
  unitMarker.remove();
  if (signal) {
    const rowIndex = getUnitOrder(signal).indexOf(selection.unitIndex);
    unitMarker.style.top = `${(100 * rowIndex) / unitCount}%`;
    unitMarker.style.height = `${100 / unitCount}%`;
    signal.elements.track.append(unitMarker);
  }

  const { colors, caption } = computeStepColors();
  for (const element of document.querySelectorAll(".color-caption")) {
    element.textContent = caption;
  }
  inputPanel.setColors(colors);
  selectStep(selection.stepIndex);
}

/** Selects the unit `unitNumber`. If a sample omits it, selects the next one in that direction. */
function selectUnitNumber(signalIndex, unitNumber) {
  const unitNumbers = signals[signalIndex]?.unitNumbers ?? [1];
  const requested = clamp(unitNumber || 1, 1, unitNumbers.at(-1));
  const unitIndex = requested > unitNumbers[selection.unitIndex]
    ? unitNumbers.findIndex((number) => number >= requested)
    : unitNumbers.findLastIndex((number) => number <= requested);
  selectUnit(signalIndex, unitIndex);
}

/** Sets the selection from the controls, whose values the browser restores on Back or Forward. */
function applyControlValues() {
  const stepIndex = getElement("step-slider").valueAsNumber - 1;
  selectUnitNumber(Number(getElement("signal").value), getElement("unit").valueAsNumber);
  selectStep(stepIndex);
}

function moveUnitSelection(rowOffset) {
  if (selection.signalIndex === SENSITIVITY) {
    selectUnit(0, getUnitOrder(signals[0])[0]);
    return;
  }
  const units = getUnitOrder(signals[selection.signalIndex]);
  const rowIndex = clamp(units.indexOf(selection.unitIndex) + rowOffset, 0, units.length - 1);
  selectUnit(selection.signalIndex, units[rowIndex]);
}

function moveSignalSelection(offset) {
  const signalIndex = clamp(selection.signalIndex + offset, SENSITIVITY, signals.length - 1);
  selectUnit(signalIndex, selection.unitIndex);
  signals[signalIndex]?.elements.row.scrollIntoView({ block: "end" });
}

function advancePlayback() {
  if (selection.stepIndex === stepCount - 1) {
    togglePlayback();
    return;
  }
  const maxFrameCount = PLAYBACK_DURATION_MS / MIN_FRAME_MS;
  selectStep(selection.stepIndex + Math.ceil(stepCount / maxFrameCount));
}

function togglePlayback() {
  if (playbackTimer === null) {
    if (selection.stepIndex === stepCount - 1) selectStep(0);
    const frameMs = clamp(PLAYBACK_DURATION_MS / stepCount, MIN_FRAME_MS, MAX_FRAME_MS);
    playbackTimer = setInterval(advancePlayback, frameMs);
  } else {
    clearInterval(playbackTimer);
    playbackTimer = null;
  }
  getElement("play").textContent = playbackTimer === null ? "Play" : "Pause";
}

function handleKeyDown(event) {
  const isNativeKey = NATIVE_KEYS[event.target.type]?.includes(event.key);
  if (isNativeKey || event.ctrlKey || event.metaKey || event.altKey) return;
  const stride = event.shiftKey ? 10 : 1;
  const actions = {
    arrowleft: () => selectStep(selection.stepIndex - stride),
    arrowright: () => selectStep(selection.stepIndex + stride),
    arrowup: () => moveUnitSelection(-stride),
    arrowdown: () => moveUnitSelection(stride),
    home: () => selectStep(0),
    end: () => selectStep(stepCount - 1),
    n: () => moveSignalSelection(1),
    p: () => moveSignalSelection(-1),
    escape: () => selectUnit(SENSITIVITY, 0),
    " ": togglePlayback,
  };
  const action = actions[event.key.toLowerCase()];
  if (action) {
    event.preventDefault();
    action();
  }
}

function initializeHeader() {
  document.title = data.title;
  getElement("title").textContent = data.title;
  getElement("description").textContent = data.description;
  getElement("prediction-title").textContent = data.predictionTitle;
  const slider = getElement("step-slider");
  slider.max = stepCount;
  slider.style.margin = `0 calc(${50 / stepCount}% - 8px)`; // aligns the thumb with the cursor
}

function addEventHandlers() {
  getElement("step-slider").oninput = (event) => selectStep(event.target.valueAsNumber - 1);
  getElement("signal").onchange = (event) => {
    selectUnit(Number(event.target.value), selection.unitIndex);
  };
  getElement("unit").onchange = applyControlValues;
  getElement("sort-units").onchange = () => {
    signals.forEach(drawHeatmap);
    applyControlValues();
  };
  window.onpageshow = () => {
    if (!getElement("sort-units").checked) signals.forEach(drawHeatmap);
    applyControlValues();
  };
  getElement("play").onclick = togglePlayback;
  document.onkeydown = handleKeyDown;
  const observer = new ResizeObserver(() => resizeCallbacks.forEach((redraw) => redraw()));
  observer.observe(getElement("toolbar"));
}

initializeHeader();
const inputPanel = createInputPanel();
if (data.gradientComparison) createGradientComparison(data.gradientComparison);
createTimeline();
addEventHandlers();
selectUnit(SENSITIVITY, 0);
