set -euo pipefail
source "$RECIPE_DIR/cell.sh"

mkdir -p "$PREFIX/lib"
cp -L "$("$CXX" -print-file-name="$KILN_LIBRARY")" "$PREFIX/lib/$KILN_LIBRARY"
