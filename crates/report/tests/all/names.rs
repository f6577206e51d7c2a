use capsan_report::names::{short, variable, without_templates};

#[test]
fn functions_lose_their_parameters_and_abi_namespaces() {
    assert_eq!(short("_Z5scaleIfEvPT_i"), "scale<float>");
    assert_eq!(short("_ZN12_GLOBAL__N_14fillEPf"), "fill");
    assert_eq!(short("_ZN3cub16CUB_300001_SM_906detail4scanILi4EEEvPi"), "cub::detail::scan<4>");
    assert_eq!(short("_Z4stepPf.constprop.0"), "step");
    assert_eq!(short("_ZN6MatrixlsEi"), "Matrix::operator<<");
}

#[test]
fn names_that_are_not_mangled_are_kept() {
    for name in ["f", "i", "triton_poi_fused_add_0", "<module>", "_Z", "_Zebra"] {
        assert_eq!(short(name), name);
    }
}

#[test]
fn long_template_arguments_are_elided_from_the_inside() {
    let long = "a_type_with_a_name_that_goes_on_and_on_and_on_and_on_and_on";
    assert_eq!(short(&format!("_Z3runI4WrapI{}{long}EEvv", long.len())), "run<Wrap<...>>");
    assert_eq!(short(&format!("_Z3runI{}{long}Evv", long.len())), "run<...>");
    assert_eq!(without_templates("Grid<int>::at<Wrap<...>>"), "Grid::at");
}

#[test]
fn a_functions_variable_has_its_declared_name() {
    assert_eq!(variable("_ZZ9transposePfE4tile"), "tile");
    assert_eq!(variable("_ZN6tables7weightsE"), "tables::weights");
}
