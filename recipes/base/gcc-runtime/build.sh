set -euo pipefail
source "$RECIPE_DIR/cell.sh"

mkdir -p "$PREFIX/lib"
"$("$CXX" -print-prog-name=strip)" --strip-debug -o "$PREFIX/lib/$KILN_LIBRARY" "$("$CXX" -print-file-name="$KILN_LIBRARY")"
