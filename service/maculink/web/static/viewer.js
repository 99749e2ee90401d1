// The image viewer: B-scan navigation, overlays, the scan map, and the previous visit's pane.

const PRELOAD_RADIUS = 3;
const WHEEL_STEP_PX = 40;
const SWIPE_STEP_PX = 14;
const KEY_STEPS = { ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1, PageUp: -5, PageDown: 5, Home: -Infinity, End: Infinity };
const KEY_CONTROLS = { h: "[data-overlay=heatmap]", o: "[data-overlay=outlines]", n: "[data-next-finding]" };

class Viewer {
  constructor(root) {
    this.root = root;
    this.stage = root.querySelector(".stage");
    this.slider = root.querySelector("[type=range]");
    this.map = root.querySelector("[data-map]");
    this.panes = [...root.querySelectorAll("[data-pane]")];
    this.frames = [...root.querySelectorAll(".scrubber li")];
    // Responses are `no-store`, so images are cached here, by URL, for the life of the page.
    const initialImage = root.querySelector("[data-pane=current] img");
    this.imageCache = new Map([[initialImage.getAttribute("src"), initialImage]]);
    this.wheelDistance = 0;

    this.addListeners();
    this.render();
    if (this.map) this.loadMap();
  }

  get index() {
    return this.slider.valueAsNumber;
  }

  addListeners() {
    const addListener = (selector, type, listener, options) => {
      for (const element of this.root.querySelectorAll(selector)) element.addEventListener(type, listener, options);
    };
    addListener("[type=range], [data-overlay]", "input", () => this.render());
    addListener("[data-thickness]", "input", () => this.loadMap());
    addListener("[data-step]", "click", (event) => this.selectFrame(this.index + Number(event.currentTarget.dataset.step)));
    addListener("[data-next-finding]", "click", () => this.selectNextFinding());
    addListener("[data-full-screen]", "click", () => this.toggleFullScreen());
    this.root.addEventListener("keydown", (event) => this.handleKey(event));
    if (this.frames.length < 2) return;
    addListener("[data-pane]", "wheel", (event) => this.handleWheel(event), { passive: false });
    addListener("[data-pane]", "pointerdown", (event) => this.startSwipe(event));
    addListener(".scrubber li", "click", (event) => {
      this.selectFrame(this.frames.indexOf(event.currentTarget));
      this.takeFocus();
    });
  }

  selectFrame(index) {
    this.slider.value = Math.max(0, Math.min(this.frames.length - 1, index));
    this.render();
  }

  selectNextFinding() {
    const indices = [...this.frames.keys()].filter((index) => "finding" in this.frames[index].dataset);
    this.selectFrame(indices.find((index) => index > this.index) ?? indices[0]);
  }

  // Keys go to the viewer that was used last, unless the user is typing.
  takeFocus() {
    if (!document.activeElement.matches("textarea, [type=text]")) this.stage.focus({ preventScroll: true });
  }

  async toggleFullScreen() {
    if (document.fullscreenElement) return document.exitFullscreen();
    await this.root.requestFullscreen();
    this.takeFocus();
  }

  handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const selector = KEY_CONTROLS[event.key.toLowerCase()];
    if (selector) this.root.querySelector(selector)?.click();
    else if (event.key in KEY_STEPS && this.frames.length > 1) {
      event.preventDefault();
      this.selectFrame(this.index + KEY_STEPS[event.key]);
    }
  }

  handleWheel(event) {
    if (event.ctrlKey) return;
    event.preventDefault();
    this.takeFocus();
    this.wheelDistance += event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * WHEEL_STEP_PX;
    if (Math.abs(this.wheelDistance) < WHEEL_STEP_PX) return;
    this.selectFrame(this.index + Math.sign(this.wheelDistance));
    this.wheelDistance = 0;
  }

  startSwipe({ currentTarget: pane, clientX: startX, pointerId, button }) {
    if (button !== 0) return;
    const startIndex = this.index;
    pane.setPointerCapture(pointerId);
    pane.onpointermove = ({ clientX }) => this.selectFrame(startIndex + Math.trunc((clientX - startX) / SWIPE_STEP_PX));
    pane.onlostpointercapture = () => (pane.onpointermove = null);
  }

  // Returns undefined where the previous visit has no matching B-scan.
  getImageUrl(pane, index) {
    const path = this.frames[index]?.dataset[`${pane.dataset.pane}Url`];
    const overlays = [...this.root.querySelectorAll("[data-overlay]:checked")];
    const query = overlays.map((checkbox) => `${checkbox.dataset.overlay}=true`).join("&");
    return path && query ? `${path}?${query}` : path;
  }

  getImage(pane, url) {
    if (!this.imageCache.has(url)) {
      const { alt } = pane.querySelector("img");
      this.imageCache.set(url, Object.assign(new Image(), { src: url, alt, draggable: false }));
    }
    return this.imageCache.get(url);
  }

  // Returns a function that displays the loaded image, so that both panes change together.
  async loadPane(pane, index) {
    const url = this.getImageUrl(pane, index);
    const image = url && this.getImage(pane, url);
    const isLoaded = await image?.decode().then(() => true, () => false);
    if (!isLoaded) this.imageCache.delete(url);
    return () => {
      if (isLoaded) pane.querySelector("img").replaceWith(image);
      pane.querySelector("img").hidden = !isLoaded;
      const failure = url ? "This image could not be loaded." : "No matching B-scan.";
      pane.querySelector("figcaption").textContent = isLoaded ? this.frames[index].dataset[`${pane.dataset.pane}Caption`] : failure;
    };
  }

  // One frame is awaited at a time, so a fast drag requests only the frames that it can display.
  // The captions and the line on the map change together with the images.
  async render() {
    this.slider.setAttribute("aria-valuetext", this.frames[this.index].dataset.currentCaption);
    if (this.isLoading) return;
    this.isLoading = true;
    const index = this.index;
    const url = this.getImageUrl(this.panes.at(-1), index);
    for (const display of await Promise.all(this.panes.map((pane) => this.loadPane(pane, index)))) display();
    this.displayedIndex = index;
    this.drawScanLine();
    this.isLoading = false;
    if (url !== this.getImageUrl(this.panes.at(-1), this.index)) return this.render();
    if (this.imageCache.has(url)) this.preloadFrames(index);
  }

  preloadFrames(centreIndex) {
    for (let index = centreIndex - PRELOAD_RADIUS; index <= centreIndex + PRELOAD_RADIUS; index++) {
      for (const pane of this.panes) {
        const url = this.getImageUrl(pane, index);
        if (url) this.getImage(pane, url);
      }
    }
  }

  async loadMap() {
    const getUrl = () => this.map.dataset.map + (this.map.querySelector("[data-thickness]:checked") ? "?thickness=true" : "");
    const url = getUrl();
    try {
      const response = await fetch(url, { redirect: "error" });
      if (!response.ok) throw new Error(response.statusText);
      const { image, caption, lines } = await response.json();
      if (url !== getUrl()) return;
      this.map.querySelector("image").setAttribute("href", image);
      this.map.querySelector("figcaption").textContent = caption;
      this.scanLines = lines;
      this.drawScanLine();
    } catch {
      this.map.querySelector("image").removeAttribute("href");
      this.map.querySelector("figcaption").textContent = "The map could not be loaded.";
    }
  }

  drawScanLine() {
    if (!this.scanLines?.[this.displayedIndex]) return;
    const [[x1, y1], [x2, y2]] = this.scanLines[this.displayedIndex];
    for (const [name, value] of Object.entries({ x1, y1, x2, y2 })) {
      this.map.querySelector("line").setAttribute(name, value);
    }
  }
}

for (const root of document.querySelectorAll("[data-viewer]:has(.stage)")) new Viewer(root);
