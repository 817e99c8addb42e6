//! Internal redirects between differently limited locations.
//!
//! The native module decides once, after `try_files`. Lua decides before it, and again in each
//! location on the way. So a request can meet more limits, and on one kind of error page fewer.

use bstr::ByteSlice;
use ratelimitly_config::syntax::Directive;
use ratelimitly_config::{ErrorPages, Scope};

use crate::translate::blocks::{Block, Blocks};
use crate::translate::findings::Findings;
use crate::translate::locations::{Router, Routers, may_end_in_a_slash};
use crate::translate::variables::Variables;

/// Variables that `try_files` changes.
const PATH_VARIABLES: [&str; 4] =
    ["uri", "document_uri", "request_filename", "fastcgi_script_name"];

pub fn find<'a>(
    blocks: &'a Blocks<'a>,
    routers: &Routers<'a>,
    variables: &Variables,
    findings: &mut Findings,
) {
    for block in blocks.iter().filter(|block| blocks.serves(block) || block.is("if")) {
        let Some(router) = routers.around(block) else { continue };
        for directive in blocks.inherited(block, "error_page") {
            page_of_a_denial(directive, block, router, findings);
        }
        let decides =
            blocks.serves(block) && block.is_active() && block.all("return").next().is_none();
        let Some(scope) = block.scope.filter(|_| decides) else { continue };
        let from = Origin { variables, router, block, scope };
        // The access phase ends such a request, though its error page may follow.
        let gets_content = !denies_all(blocks, block);
        for directive in block.all("try_files").filter(|_| gets_content) {
            from.try_files(directive, findings);
        }
        for directive in blocks.inherited(block, "error_page") {
            // A refused request meets no further limit on the way to its page.
            match directive.arguments() {
                [codes @ .., uri]
                    if codes.iter().any(|code| **code != *b"429" && !code.starts_with(b"=")) =>
                {
                    from.after_decision(directive, uri, findings)
                }
                _ => {}
            }
        }
        for directive in blocks.inherited(block, "post_action") {
            directive
                .arguments()
                .iter()
                .for_each(|uri| from.after_decision(directive, uri, findings));
        }
        if gets_content && !block.makes_content() && may_end_in_a_slash(block) {
            let folder = match block.location() {
                Some((b"" | b"^~" | b"=", path)) => path.strip_suffix(b"/").unwrap_or(path),
                _ => b"",
            };
            for directive in blocks.inherited(block, "index") {
                for file in directive.arguments() {
                    let folder =
                        if file.starts_with(b"/") { vec![] } else { [folder, b"/"].concat() };
                    from.after_decision(directive, &[&folder, &**file].concat(), findings);
                }
            }
        }
    }
}

/// `access` charges nothing for a page that is served with the status 401, 403 or 429.
fn page_of_a_denial(directive: &Directive, from: &Block, router: &Router, findings: &mut Findings) {
    // Where there are limits a 429 is ours, and the native module charges nothing more for its page.
    let denial =
        |status: &[u8]| matches!(status, b"401" | b"403") || (status == b"429" && !from.limits());
    let [codes @ .., uri] = directive.arguments() else { return };
    let served_so = match codes.last().and_then(|last| last.strip_prefix(b"=")) {
        Some(status) => denial(status),
        None => codes.iter().any(|code| denial(code)),
    };
    let skips = |target: &&Block| {
        target.limits() && target.scope.is_some_and(|scope| scope.error_pages == ErrorPages::Skip)
    };
    for target in router.targets(uri).into_iter().filter(skips).filter(|_| served_so) {
        let message = format!(
            "a page served as 401, 403 or 429 skips the limits of {}; to keep them, write \"=\" alone \
             before the target, which then sets the status, or give it \"ratelimitly_error_pages limit\"",
            findings.describe(target.head)
        );
        // A rule that the page only inherits was not written for it.
        match target.all("ratelimitly").next() {
            Some(_) => findings.refuse(directive, message),
            None => findings.warn(directive, message),
        }
    }
}

/// Whether the `allow` and `deny` rules that apply let nobody in.
fn denies_all<'a>(blocks: &Blocks<'a>, block: &Block<'a>) -> bool {
    let has_rules = |block: &&Block| block.all("allow").chain(block.all("deny")).next().is_some();
    let owner = blocks.outwards(block).find(has_rules);
    let any_will_do = blocks.inherited(block, "satisfy").iter().any(|satisfy| satisfy.says("any"));
    !any_will_do
        && owner.is_some_and(|owner| {
            owner.all("allow").next().is_none() && owner.all("deny").any(|deny| deny.says("all"))
        })
}

/// Whether entering a location gives a variable its value, by `set` or by a capture.
fn defines(location: &Block, name: &str) -> bool {
    let captures = location.location().is_some_and(|(modifier, pattern)| {
        let group = if name.parse::<u8>().is_ok() { "(".into() } else { format!("<{name}>") };
        modifier.starts_with(b"~") && pattern.to_ascii_lowercase().contains_str(group)
    });
    captures || location.all("set").any(|set| set.says(&format!("${name}")))
}

/// A block with a scope, which requests leave for another of its server.
struct Origin<'a> {
    variables: &'a Variables<'a>,
    router: &'a Router<'a>,
    block: &'a Block<'a>,
    scope: &'a Scope,
}

impl Origin<'_> {
    fn try_files(&self, directive: &Directive, findings: &mut Findings) {
        let Some(fallback) = directive.arguments().last() else { return };
        let here = findings.describe(self.block.head);
        let mut warn = |change: String| {
            findings.warn(directive, format!("Lua decides before try_files, so {change}"))
        };
        if fallback.starts_with(b"=") && self.block.limits() {
            warn(format!(
                "a request for a missing file now counts against the limits of {here}; allow for that in their rates"
            ));
        }
        let targets = self.router.targets(fallback);
        for name in self.variables.of(self.scope).iter().filter(|_| self.block.limits()) {
            if PATH_VARIABLES.contains(&&name[..])
                || targets.iter().any(|target| defines(target, name))
            {
                warn(format!(
                    "the rules of {here} see ${name} as it is before; build them on a variable that does not change"
                ));
            }
        }
        let differs = |target: &&Block| {
            target.scope.is_none_or(|other| {
                let (ours, theirs) = (self.scope, other);
                let same_rules = (&ours.zones, &ours.guards, &ours.label)
                    == (&theirs.zones, &theirs.guards, &theirs.label);
                (self.block.limits() && !same_rules) || self.takes_report_of(target)
            })
        };
        for target in targets.into_iter().filter(differs) {
            let message = format!(
                "Lua decides before try_files, so a request that goes on to {} now meets the \
                 rules and report of {here} first; give both the same, or keep only those of the target",
                findings.describe(target.head)
            );
            findings.warn(directive, message);
        }
    }

    /// For `index`, `error_page` and `post_action`, which act when the native module has decided.
    fn after_decision(&self, directive: &Directive, uri: &[u8], findings: &mut Findings) {
        for target in self.router.targets(uri) {
            let adds_limit = target.scope.is_some_and(|other| {
                other.zones.iter().any(|zone| !self.scope.zones.contains(zone))
                    || other.guards.iter().any(|guard| !self.scope.guards.contains(guard))
            });
            let change = match (self.block.limits() && adds_limit, self.takes_report_of(target)) {
                (true, _) => "meets the limits of both; give both the same rules",
                (_, true) => "is reported to the tracker of the first; give both the same report",
                _ => continue,
            };
            let (here, there) =
                (findings.describe(self.block.head), findings.describe(target.head));
            findings.warn(
                directive,
                format!(
                    "a request that this sends from {here} to {there} {change} if that is not meant"
                ),
            );
        }
    }

    /// The first report that a request meets is the one sent.
    fn takes_report_of(&self, target: &Block) -> bool {
        self.block.reports() && self.scope.report != target.scope.and_then(|scope| scope.report)
    }
}
