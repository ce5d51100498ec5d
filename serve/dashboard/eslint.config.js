// The ESLint configuration for the dashboard's own scripts and tests.
import js from "@eslint/js";
import globals from "globals";

export default [
  { ignores: ["vendor"] },
  js.configs.recommended,
  { languageOptions: { globals: { ...globals.browser, uPlot: "readonly" } }, rules: { eqeqeq: "error", "prefer-const": "error" } },
  { files: ["test/*", "tools/*"], languageOptions: { globals: globals.node } },
];
