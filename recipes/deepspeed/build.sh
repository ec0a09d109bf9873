source "$RECIPE_DIR/environment.sh"

bash "$RECIPE_DIR/build_wheel.sh"
install_wheel dist/*.whl
