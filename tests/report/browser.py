"""Opens pages in headless Chromium, and returns what each one displays."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = shutil.which('chromium') or shutil.which('chromium-browser')
FLAGS = (
    '--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking '
    '--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom'
)
# The pages forbid scripts, so an outer page inspects them in frames.
SCRIPT = """
const inspect = frame => {
  const page = frame.contentDocument, select = query => [...page.querySelectorAll(query)];
  const getVisibleImages = () => select('img').filter(x => x.checkVisibility()).map(x => x.alt);
  const overflows = [1280, 360].map(width => {
    frame.width = width;
    return page.documentElement.scrollWidth - page.documentElement.clientWidth;
  });
  return {
    overflows,
    text: page.body.innerText,
    tags: [...new Set(select('*').map(element => element.localName))],
    broken_images: select('img').filter(image => !image.naturalWidth).map(image => image.alt),
    broken_links: select('a').filter(a => !page.getElementById(a.hash.slice(1))).map(a => a.href),
    images: getVisibleImages(),
    images_by_filter: Object.fromEntries(select('label').map(label => {
      label.click();
      return [label.innerText.trim(), getVisibleImages()];
    })),
  };
};
onload = () => {
  const results = [...document.querySelectorAll('iframe')].map(inspect);
  document.querySelector('output').textContent = JSON.stringify(results);
};
"""


def inspect_pages(paths, scratch_directory):
    """Return the result of `inspect` for each page, from one browser process."""
    if not CHROMIUM:
        pytest.skip('chromium is not on PATH')
    frames = ''.join(f'<iframe src="{path.as_uri()}"></iframe>' for path in paths)
    outer_page = scratch_directory / 'frames.html'
    outer_page.write_text(f'<!doctype html><script>{SCRIPT}</script><output></output>{frames}')
    command = [CHROMIUM, *FLAGS.split(), f'--user-data-dir={scratch_directory / "profile"}']
    command += ['--blink-settings=lazyLoadEnabled=false']
    if hasattr(os, 'geteuid') and os.geteuid() == 0:
        command += ['--no-sandbox']
    process = subprocess.run(
        [*command, outer_page.as_uri()], capture_output=True, check=True, timeout=300
    )
    output = re.search('<output>(.*)</output>', process.stdout.decode(), re.DOTALL)[1]
    return json.loads(html.unescape(output))
