// Points on Leaflet, whose (lat, lng) is (map_y, map_x). Each square of the screen is painted once for each zoom.
import { leaflet as L } from "nicegui-leaflet";

const WHOLE = L.latLngBounds([-1, -1], [1, 1]);
const REACH_PX = 12; // of a click and of the pointer
const SQUARE_PX = 512;
const MOST_CORNERS = 40;
const MISSING = 255;
const FAINT = [222, 222, 228];
const decoded = (text, Type) => new Type(Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0)).buffer);

// The pixels of a dot around its centre, each with how much of it is covered.
function dot(radius) {
  const pixels = [];
  for (let y = -Math.ceil(radius); y <= Math.ceil(radius); y++)
    for (let x = -Math.ceil(radius); x <= Math.ceil(radius); x++) {
      const cover = Math.min(1, radius + 0.5 - Math.hypot(x, y));
      if (cover > 0) pixels.push({ x, y, cover: 0.85 * cover });
    }
  return pixels;
}

export default {
  template: `<div class="scatter" :class="{ selecting }">
    <div ref="map" class="scatter-map" aria-label="The map"></div>
    <div class="scatter-tools">
      <q-btn-toggle v-model="selecting" no-caps unelevated dense padding="4px 12px" toggle-color="primary"
        :options="[{ label: 'Select', value: true }, { label: 'Move', value: false }]" />
      <q-btn flat dense icon="add" aria-label="Zoom in" @click="zoomBy(1)" />
      <q-btn flat dense icon="remove" aria-label="Zoom out" @click="zoomBy(-1)" />
      <q-btn flat dense icon="fit_screen" aria-label="The whole map" @click="showAll" />
    </div>
    <div v-if="hint" class="scatter-hint" :style="hint.at">{{ hint.text }}</div>
  </div>`,
  props: {
    places: String, // x and y of each point, as float32 in base64
    colouring: Object, // each point's code as a byte in base64, and each code's colour and name; `only` stands out
    start: Array, // x, y and zoom, or null for the whole map
    outline: Array, // the corners of the selection, each as [x, y]
    resourcePath: String,
  },
  data: () => ({ selecting: true, hint: null }),
  async mounted() {
    await this.$nextTick();
    const href = `${window.path_prefix}${this.resourcePath}/leaflet/leaflet.css`;
    await new Promise((onload) =>
      document.head.prepend(Object.assign(document.createElement("link"), { rel: "stylesheet", href, onload })),
    );
    if (!this.$refs.map) return;
    this.xy = decoded(this.places, Float32Array);
    this.map = L.map(this.$refs.map, {
      crs: L.CRS.Simple,
      minZoom: 6,
      maxZoom: 15,
      zoomSnap: 0.125,
      maxBounds: WHOLE.pad(2),
      attributionControl: false,
      zoomControl: false,
      doubleClickZoom: false,
      boxZoom: false,
      fadeAnimation: false,
      trackResize: false,
    });
    this.extent = L.latLngBounds([]);
    for (let i = 0; i < this.xy.length; i += 2) this.extent.extend([this.xy[i + 1], this.xy[i]]);
    if (this.start) this.map.setView([this.start[1], this.start[0]], this.start[2]);
    else this.showAll();
    this.dots = L.gridLayer({ tileSize: SQUARE_PX, minZoom: 6, bounds: WHOLE.pad(0.05), updateWhenZooming: false });
    this.dots.createTile = this.paint;
    this.lasso = L.polygon([], { color: "#1b1b1f", weight: 1.5, fillOpacity: 0.06, interactive: false }).addTo(this.map);
    this.map.on("moveend", () => {
      const { lng, lat } = this.map.getCenter();
      this.$emit("moved", { at: [lng, lat, this.map.getZoom()] });
    });
    for (const name of ["pointerdown", "pointermove", "pointerup", "pointercancel", "pointerleave"])
      this.$refs.map.addEventListener(name, this[name]);
    this.observer = new ResizeObserver(this.resize);
    this.observer.observe(this.$refs.map);
    const now = { immediate: true };
    this.$watch("selecting", (selecting) => this.map.dragging[selecting ? "disable" : "enable"](), now);
    this.$watch("outline", this.showOutline, now);
    this.$watch(() => [this.colouring.codes, this.colouring.colours, this.colouring.only].join(), this.recolour, now);
  },
  unmounted() {
    this.observer?.disconnect();
    this.map?.remove();
  },
  methods: {
    resize() {
      const wasWhole = this.map.getBounds().contains(this.extent);
      this.map.invalidateSize();
      if (wasWhole && !this.map.getBounds().contains(this.extent)) this.showAll();
    },
    showAll() {
      this.map.fitBounds(this.extent, { paddingTopLeft: [16, 60], paddingBottomRight: [16, 16], maxZoom: 10 });
    },
    zoomBy(levels) {
      this.map.setZoom(this.map.getZoom() + levels);
    },
    showOutline() {
      this.lasso.setLatLngs((this.outline ?? []).map(([x, y]) => [y, x]));
    },
    recolour() {
      this.codes = decoded(this.colouring.codes, Uint8Array);
      this.dots.remove().addTo(this.map); // `redraw` fails between whole zooms
    },
    paint({ x: column, y: row, z: zoom }) {
      const { xy, codes } = this;
      const { colours, only } = JSON.parse(JSON.stringify({ ...this.colouring, codes: "" })); // Vue's proxies are slow
      const density = Math.min(2, Math.ceil(window.devicePixelRatio));
      const [step, scale] = [SQUARE_PX * density, 2 ** zoom * density];
      const edge = step + 2 * density; // squares overlap, or seams would show between whole zooms
      const radius = density * Math.min(4, Math.max(1.1, (0.75 * 2 ** zoom) / Math.sqrt(codes.length)));
      const [image, stamp] = [new ImageData(edge, edge), dot(radius)];
      const pixels = image.data.fill(255);
      for (const faint of [true, false])
        for (let i = 0; i < codes.length; i++) {
          if ((only === null ? codes[i] === MISSING : codes[i] !== only) !== faint) continue;
          const left = Math.round(xy[2 * i] * scale - column * step);
          const top = Math.round(-xy[2 * i + 1] * scale - row * step);
          if (Math.min(left, top) < -radius - 1 || Math.max(left, top) > edge + radius) continue;
          const colour = faint ? FAINT : (colours[codes[i]] ?? [90, 90, 100]);
          for (const { x, y, cover } of stamp) {
            if (left + x < 0 || left + x >= edge || top + y < 0 || top + y >= edge) continue;
            const at = 4 * ((top + y) * edge + left + x);
            for (let part = 0; part < 3; part++) pixels[at + part] += (colour[part] - pixels[at + part]) * cover;
          }
        }
      const canvas = Object.assign(document.createElement("canvas"), { width: edge, height: edge });
      canvas.style.setProperty("--edge", `${edge / density}px`);
      canvas.getContext("2d").putImageData(image, 0, 0);
      return canvas;
    },
    pointerdown(event) {
      this.showOutline();
      this.path = event.isPrimary && !event.button ? [this.map.mouseEventToContainerPoint(event)] : null; // or a pinch
      if (this.path && this.selecting) this.$refs.map.setPointerCapture(event.pointerId);
    },
    pointermove(event) {
      const point = this.map.mouseEventToContainerPoint(event);
      this.hint = this.path ? null : this.hintAt(point);
      this.path?.push(point);
      if (this.path && this.selecting) this.lasso.setLatLngs(this.path.map((each) => this.map.containerPointToLatLng(each)));
    },
    pointerup() {
      let [corners, [first]] = [this.path, this.path ?? []];
      this.path = null;
      if (!corners) return;
      if (corners.every((each) => each.distanceTo(first) < REACH_PX / 2)) {
        const turns = Array.from({ length: 12 }, (_, step) => (step * Math.PI) / 6);
        corners = turns.map((turn) => first.add([REACH_PX * Math.cos(turn), REACH_PX * Math.sin(turn)]));
      } else if (!this.selecting) return;
      for (let slack = 0.5; slack < 1 || corners.length > MOST_CORNERS; slack *= 2)
        corners = L.LineUtil.simplify(corners, slack);
      const places = corners.map((each) => this.map.containerPointToLatLng(each));
      this.lasso.setLatLngs(places);
      this.$emit("outlined", { corners: places.flatMap(({ lng, lat }) => [lng, lat]) });
    },
    pointercancel() {
      this.path = null;
      this.showOutline();
    },
    pointerleave() {
      this.hint = null;
    },
    hintAt(point) {
      const [{ lng, lat }, { xy }] = [this.map.containerPointToLatLng(point), this];
      let [nearest, least] = [-1, (REACH_PX / 2 ** this.map.getZoom()) ** 2];
      for (let i = 0; i < xy.length; i += 2) {
        const distance = (xy[i] - lng) ** 2 + (xy[i + 1] - lat) ** 2;
        if (distance < least) [nearest, least] = [i / 2, distance];
      }
      const text = this.colouring.names[this.codes[nearest]] ?? "No value";
      return nearest < 0 ? null : { text, at: { left: `${point.x + 14}px`, top: `${point.y + 14}px` } };
    },
  },
};
