//! The directive files in the manual load as they are printed.

use crate::support::*;

#[test]
fn every_directive_file_loads_without_a_warning() {
    let pages = [
        include_str!("../../../../docs/configuration.md"),
        include_str!("../../../../docs/accounts.md"),
        include_str!("../../../../docs/final-costs.md"),
        include_str!("../../../../docs/fleet.md"),
        include_str!("../../../../docs/shedding.md"),
    ];
    let blocks = pages.iter().flat_map(|page| page.split("```"));
    let examples = blocks.filter_map(|block| block.strip_prefix("nginx\n"));
    let files: Vec<_> = examples.filter(|text| !text.starts_with("# nginx.conf")).collect();
    assert!(!files.is_empty());
    for text in files {
        let text = format!("{text} resolver 127.0.0.1;");
        let config = load(&[("main.conf", &text[..]), ("api.key", KEY)]).unwrap();
        assert_eq!(config.warnings, []);
    }
}
