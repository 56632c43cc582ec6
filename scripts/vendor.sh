#!/usr/bin/env bash
# Bundle the console's libraries, with their licences, into headrace/console/vendor. Only this needs Node.
set -euo pipefail
out=$(cd "$(dirname "$0")/.." && pwd)/headrace/console/vendor
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
npm install --silent --ignore-scripts --no-audit --no-fund --prefix . esbuild@0.28.2 preact@11.3.0 htm@3.1.1 \
  lossless-json@4.3.4 @dagrejs/dagre@3.1.5 uplot@1.6.32 codemirror@6.0.2 @codemirror/{lang-xml,lint,language}@6 @lezer/highlight@1
cat > base.js <<'END'
import { h } from "preact";
import htm from "htm";
export const html = htm.bind(h);
export { render } from "preact";
export { useEffect, useErrorBoundary, useMemo, useRef, useState } from "preact/hooks";
export { parse, stringify } from "lossless-json";
END
echo 'export { graphlib, layout } from "@dagrejs/dagre";' > dagre.js
echo 'export { default } from "uplot";' > uplot.js
cat > codemirror.js <<'END'
export { EditorView, basicSetup } from "codemirror";
export { xml } from "@codemirror/lang-xml";
export { lintGutter, setDiagnostics } from "@codemirror/lint";
export { HighlightStyle, syntaxHighlighting } from "@codemirror/language";
export { tags } from "@lezer/highlight";
END
rm -rf "$out"
node_modules/.bin/esbuild {base,dagre,uplot,codemirror}.js --bundle --minify --format=esm --log-level=error --outdir="$out"
cp node_modules/uplot/dist/uPlot.min.css "$out/uplot.css"
find node_modules -maxdepth 3 -iname 'licen[sc]e*' -not -path '*esbuild*' | sort | while read -r file; do
  folder=$(dirname "$file")
  printf '==== %s %s\n\n%s\n\n' "${folder#node_modules/}" "$(node -p "require('./$folder/package.json').version")" "$(cat "$file")"
done > "$out/LICENSES.txt"
