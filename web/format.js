const KIB = 1024;
const MIB = KIB * 1024;
const GIB = MIB * 1024;

/** Binary units, as the nodes read them. */
export function size(bytes) {
  if (!bytes) return "0";
  if (bytes >= GIB) return `${(bytes / GIB).toFixed(1)} GB`;
  return bytes >= MIB ? `${Math.round(bytes / MIB)} MB` : `${Math.ceil(bytes / KIB)} KB`;
}

/** For a size that is advised: typed in, it is no less than `bytes`. */
export function sizeAtLeast(bytes) {
  const step = bytes >= GIB ? GIB / 10 : bytes >= MIB ? MIB : KIB;
  return size(Math.ceil(bytes / step) * step);
}

export function time(seconds) {
  return seconds >= 0.095 ? `${seconds.toFixed(2)} s` : `${Math.round(seconds * 1000)} ms`;
}

export function rate(bytesPerSecond) {
  if (bytesPerSecond < 1e9) return `${Math.ceil(bytesPerSecond / 1e6)} MB/s`;
  return `${(bytesPerSecond / 1e9).toFixed(1)} GB/s`;
}

const KINDS = { model: "Model", clip: "Text encoder", vae: "VAE", side: "Side model" };

export function kindName(kind) {
  return KINDS[kind];
}
