set -euo pipefail
source "$RECIPE_DIR/cell.sh"

"$BUILD_PREFIX/bin/python" "$RECIPE_DIR/repackage.py" "$PKG_NAME" "$KILN_TRIPLE" "$KILN_WORK/sources" "$PREFIX"
