//! Renames `$limit_req_status`. Where no limit applied it has no value, which a log shows as `-`
//! and all else takes for empty. A variable of ours must have a value, so there is one for each.

use bstr::ByteSlice;
use ratelimitly_config::syntax::everything;
use regex::bytes::Regex;

use crate::handler::Code;
use crate::translate::blocks::Block;
use crate::translate::findings::Findings;
use crate::translate::sources::Sources;

const OR_DASH: &str = "ratelimitly_limit_req_status";
const OR_EMPTY: &str = "ratelimitly_limit_req_or_empty";

/// Returns the line to add to `http`, if one is needed.
pub fn rename(http: &Block, sources: &mut Sources, findings: &mut Findings) -> Option<String> {
    let after = |start| Regex::new(&format!(r"(?i-u)({start})limit_req_status\b"));
    let [in_nginx, in_lua] = [r"\$\{?", r#"\bvar\.|\bvar\[["']"#]
        .map(|start| after(start).expect("both patterns are fixed"));

    let mut uses: usize =
        sources.files.iter().map(|file| in_nginx.find_iter(&file.text).count()).sum();
    for format in http.all("log_format") {
        let shows_no_dash = |word: &[u8]| matches!(word, b"escape=json" | b"escape=none");
        let text = &findings.document.files[format.file].text[format.span.clone()];
        if in_nginx.is_match(text) && !format.arguments().iter().any(|word| shows_no_dash(word)) {
            uses -= in_nginx.find_iter(text).count();
            let renamed = in_nginx.replace_all(text, format!("${{1}}{OR_DASH}").as_bytes());
            sources.replace(format.file, format.span.clone(), &renamed);
        }
    }
    sources.replace_everywhere(in_nginx, format!("${{1}}{OR_EMPTY}"));
    sources.replace_everywhere(in_lua, format!("${{1}}{OR_DASH}"));
    find_readers_in_lua(findings);
    (uses > 0)
        .then(|| format!(r#"map ${OR_DASH} ${OR_EMPTY} {{ volatile; - ""; default ${OR_DASH}; }}"#))
}

fn find_readers_in_lua(findings: &mut Findings) {
    let document = findings.document;
    for directive in everything(&document.directives) {
        let code = Code::of(document, directive, Some(document.folder(directive)));
        if code.is_some_and(|code| code.text.to_ascii_lowercase().contains_str("limit_req_status"))
        {
            let message = match directive.name().ends_with(b"_file") {
                true => {
                    "its file reads $limit_req_status, and is not changed; have it read \
                     $ratelimitly_limit_req_status, which is \"-\" where no limit applied"
                }
                false => {
                    "reads $limit_req_status, which is now \"-\" rather than nil where no limit \
                     applied; if it tests for that, compare with \"-\""
                }
            };
            findings.warn(directive, message);
        }
    }
}
