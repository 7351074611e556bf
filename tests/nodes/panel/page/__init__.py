"""Tests in real Chromium on ComfyUI's own page. As a package, they can share fixtures that end with it."""
