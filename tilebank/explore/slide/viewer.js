// The slide viewer. Leaflet's (lat, lng) is (y, x) in µm, and its zoom is that of pyramid.py.
import { leaflet as L } from "nicegui-leaflet";

const PIXEL_ZOOMS = { minZoom: -40, maxZoom: 40 };
const SCALE_BAR_PX = 150;
const DOUBLE_CLICK_MS = 250;
const bounds = ([left, top, right, bottom]) => L.latLngBounds([top, left], [bottom, right]);

export default {
  template: `<div class="viewer">
    <div ref="map" class="viewer-map" :style="{ '--grey': grey }" aria-label="The slide"></div>
    <div class="viewer-scale"><div :style="{ width: bar.pixels + 'px' }"></div>{{ bar.text }}</div>
    <div v-if="loading" class="viewer-loading" role="progressbar" aria-label="Loading pictures"></div>
  </div>`,
  props: {
    pyramid: Object, // mpp, box, edge, leastZoom and mostZoom
    pictures: String,
    start: Object, // x, y and mpp, or null for the whole slide
    overlay: String,
    opacity: Number,
    grey: Number,
    marks: Array, // each is [x, y, edge, colour]
    picked: Array, // x, y and edge
    resourcePath: String,
  },
  data: () => ({ bar: { pixels: 0, text: "" }, loading: 0 }),
  async mounted() {
    await this.$nextTick();
    await new Promise((onload) =>
      document.head.prepend(
        Object.assign(document.createElement("link"), {
          rel: "stylesheet",
          href: `${window.path_prefix}${this.resourcePath}/leaflet/leaflet.css`,
          onload,
        }),
      ),
    );
    const { mpp, box, leastZoom, mostZoom } = this.pyramid;
    this.map = L.map(this.$refs.map, {
      crs: { ...L.CRS.Simple, transformation: L.transformation(1 / mpp, 0, 1 / mpp, 0) },
      minZoom: leastZoom - 1,
      maxZoom: mostZoom,
      zoomSnap: 0.25,
      wheelPxPerZoomLevel: 100,
      maxBounds: bounds(box).pad(2),
      attributionControl: false,
      zoomControl: false,
      preferCanvas: true,
    });
    this.addButtons();
    if (this.start) this.map.setView([this.start.y, this.start.x], Math.log2(mpp / this.start.mpp));
    else this.showAll();
    this.layer(this.pictures, 0, { className: "viewer-tissue" });
    this.squares = L.layerGroup().addTo(this.map);
    this.map.on("zoom", this.measure).on("moveend", this.report);
    this.map.on("click", ({ latlng }) => {
      clearTimeout(this.click);
      this.click = setTimeout(() => this.$emit("pick", { x: latlng.lng, y: latlng.lat }), DOUBLE_CLICK_MS);
    });
    this.map.on("dblclick", () => clearTimeout(this.click));
    this.observer = new ResizeObserver(this.resize);
    this.observer.observe(this.$refs.map);
    this.measure();
    this.$watch("overlay", this.showOverlay, { immediate: true });
    this.$watch("opacity", (opacity) => this.colours?.setOpacity(opacity));
    this.$watch(() => [this.marks, this.picked], this.drawSquares, { immediate: true });
  },
  unmounted() {
    this.observer?.disconnect();
    this.map?.remove();
  },
  methods: {
    layer(address, finest, options) {
      const finer = window.devicePixelRatio >= 1.5 ? 1 : 0;
      const layer = L.tileLayer(`${address}&zoom={z}&column={x}&row={y}`, {
        ...PIXEL_ZOOMS,
        tileSize: this.pyramid.edge >> finer,
        zoomOffset: finer,
        minNativeZoom: this.pyramid.leastZoom - finer,
        maxNativeZoom: finest - finer,
        bounds: bounds(this.pyramid.box),
        updateWhenIdle: false,
        updateWhenZooming: false,
        ...options,
      });
      layer.on("loading", () => (this.loading |= options.zIndex ?? 1));
      layer.on("load remove", () => (this.loading &= ~(options.zIndex ?? 1)));
      layer.once("tileerror", async ({ tile }) => {
        const answer = await fetch(tile.src).catch(() => null);
        if (answer && !answer.ok) this.$emit("failed", await answer.text());
      });
      return layer.addTo(this.map);
    },
    showOverlay(address) {
      this.colours?.remove();
      const options = { className: "viewer-overlay", opacity: this.opacity, zIndex: 2 };
      this.colours = address ? this.layer(address, this.pyramid.mostZoom, options) : null;
    },
    drawSquares() {
      this.squares.clearLayers();
      const frame = ([x, y, edge], color, weight) =>
        L.rectangle(bounds([x, y, x + edge, y + edge]), { color, weight, fill: false, interactive: false }).addTo(this.squares);
      for (const mark of this.marks ?? []) frame(mark, "white", 6);
      for (const mark of this.marks ?? []) frame(mark, mark[3], 3.5);
      if (this.picked) frame(this.picked, "white", 4) && frame(this.picked, "#1b1b1f", 2);
    },
    addButtons() {
      const buttons = L.control.zoom().addTo(this.map);
      const all = L.DomUtil.create("a", "viewer-all", buttons.getContainer());
      Object.assign(all, { href: "#", role: "button", title: "The whole slide", innerHTML: '<i class="material-icons">fit_screen</i>' });
      all.setAttribute("aria-label", all.title);
      L.DomEvent.disableClickPropagation(all).on(all, "click", (event) => L.DomEvent.stop(event) && this.showAll());
    },
    // The look-alikes open over the viewer's foot, and must not hide the tile that was clicked there.
    resize() {
      const [x, y, edge] = this.picked ?? [];
      const centre = this.picked && L.latLng(y + edge / 2, x + edge / 2);
      const wasSeen = centre && this.map.getBounds().contains(centre);
      this.map.invalidateSize({ pan: false });
      if (wasSeen && !this.map.getBounds().contains(centre)) this.map.panInside(centre, { padding: [0, 80] });
    },
    showAll() {
      this.map.fitBounds(bounds(this.pyramid.box), { padding: [12, 12] });
    },
    mpp() {
      return this.pyramid.mpp / 2 ** this.map.getZoom();
    },
    measure() {
      const most = SCALE_BAR_PX * this.mpp();
      const length = [5, 2, 1].map((step) => step * 10 ** Math.floor(Math.log10(most))).find((each) => each <= most);
      this.bar = { pixels: length / this.mpp(), text: length >= 1000 ? `${length / 1000} mm` : `${length} µm` };
    },
    report() {
      const { lng, lat } = this.map.getCenter();
      this.$emit("moved", { x: lng, y: lat, mpp: this.mpp() });
    },
  },
};
