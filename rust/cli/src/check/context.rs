//! The contexts of `http` that a request can be in, and the settings and handlers that apply there.

use std::collections::HashMap;
use std::iter::successors;
use std::ptr;
use std::rc::Rc;

use bstr::ByteSlice;
use ratelimitly_config::Scope;
use ratelimitly_config::syntax::{Body, Directive, flatten};

use crate::input::{Call, Handler, Loaded, Origin};
use crate::rewrites::{self, Exit, matcher};
use crate::translate::Variables;

/// The phases in which a scope can be applied, in order.
const PHASES: [&str; 5] = ["server_rewrite", "rewrite", "access", "precontent", "content"];

pub struct Site<'a> {
    pub loaded: &'a Loaded,
    /// Each comes before those inside it.
    pub contexts: Vec<Rc<Context<'a>>>,
    pub variables: Variables<'a>,
    scopes: HashMap<&'a [u8], &'a Scope>,
    /// The locations of each server, at any depth, by the address of its directive.
    locations: HashMap<*const Directive, Vec<Rc<Context<'a>>>>,
}

/// `http`, a `server`, a `location`, or an `if` or a `limit_except` in a location.
pub struct Context<'a> {
    pub head: &'a Directive,
    pub parent: Option<Rc<Self>>,
    /// Its own `return` or `rewrite` that takes its requests away.
    pub exit: Option<Exit<'a>>,
    /// Its own directives, by name. The three forms of a Lua handler are all under `PHASE_by_lua`.
    own: HashMap<&'a [u8], Vec<&'a Directive>>,
}

/// A call that applies a scope, with the handler that makes it.
pub struct Limit<'a> {
    pub phase: &'static str,
    pub directive: &'a Directive,
    pub call: &'a Call,
    /// Absent if it is chosen at run time, or the settings are unknown.
    pub scope: Option<&'a Scope>,
}

impl<'a> Site<'a> {
    pub fn new(loaded: &'a Loaded) -> Self {
        let http = flatten(&loaded.document.directives).filter(|each| each.name() == b"http");
        let mut pending: Vec<_> = http.map(|http| (http, None)).collect();
        let (mut contexts, mut locations) = (Vec::new(), HashMap::<_, Vec<_>>::new());
        while let Some((head, parent)) = pending.pop() {
            let context = Rc::new(Context::new(head, parent));
            let inner = context.directives().filter(|each| match each.name() {
                b"server" | b"location" => true,
                b"if" | b"limit_except" => context.is("location"),
                _ => false,
            });
            let first = pending.len();
            pending.extend(inner.map(|head| (head, Some(context.clone()))));
            pending[first..].reverse();
            if let Some(server) = context.enclosing("server").filter(|_| context.is("location")) {
                locations.entry(ptr::from_ref(server.head)).or_default().push(context.clone());
            }
            contexts.push(context);
        }
        let scopes = loaded.config.scopes.iter().map(|scope| (&scope.name[..], scope)).collect();
        let variables = Variables::new(&loaded.document, &loaded.config);
        Self { loaded, contexts, variables, scopes, locations }
    }

    /// Whether the settings that the Lua will run under are known.
    pub fn is_configured(&self) -> bool {
        !matches!(self.loaded.origin, Origin::Input)
    }

    pub fn scope(&self, name: &[u8]) -> Option<&'a Scope> {
        self.scopes.get(name).copied().filter(|_| self.is_configured())
    }

    /// The contexts in which a request can end up.
    pub fn endpoints(&self) -> impl Iterator<Item = &Context<'a>> {
        self.contexts.iter().map(|context| &**context).filter(|context| context.is_endpoint())
    }

    /// All those of the server that `context` is in.
    pub fn locations_beside(
        &self,
        context: &Context,
    ) -> impl Iterator<Item = &Context<'a>> + use<'_, 'a> {
        let server = context.enclosing("server").map(|server| ptr::from_ref(server.head));
        let locations = server.and_then(|server| self.locations.get(&server));
        locations.into_iter().flatten().map(|location| &**location)
    }

    pub fn handler(&self, directive: &Directive) -> Option<&'a Handler> {
        self.loaded.lua.handler(directive)
    }

    pub fn limits(&self, context: &Context<'a>) -> Vec<Limit<'a>> {
        let mut limits = Vec::new();
        for phase in PHASES {
            let Some(directive) = context.handler(phase) else { continue };
            let calls = self.handler(directive).into_iter().flat_map(|handler| &handler.calls);
            limits.extend(calls.filter(|call| call.decides()).map(|call| {
                let scope = call.scope.as_ref().and_then(|name| self.scope(name));
                Limit { phase, directive, call, scope }
            }));
        }
        limits
    }

    /// `nginx.conf:12: return`
    pub fn place(&self, directive: &Directive) -> String {
        format!("{}: {}", self.loaded.document.place(directive), directive.name().escape_ascii())
    }

    /// `"location /api" (nginx.conf:12)`
    pub fn name(&self, directive: &Directive) -> String {
        let words = bstr::join(" ", directive.words.iter().take(3).map(|word| &word[..]));
        format!("\"{}\" ({})", words.to_str_lossy(), self.loaded.document.place(directive))
    }
}

impl<'a> Context<'a> {
    fn new(head: &'a Directive, parent: Option<Rc<Self>>) -> Self {
        let mut context = Self { head, parent, exit: rewrites::exit_of(head), own: HashMap::new() };
        for directive in context.directives() {
            let name = directive.name();
            let end = name.find("_by_lua_block").or(name.find("_by_lua_file"));
            let name = end.map_or(name, |end| &name[..end + "_by_lua".len()]);
            context.own.entry(name).or_default().push(directive);
        }
        context
    }

    pub fn is(&self, kind: &str) -> bool {
        self.head.name() == kind.as_bytes()
    }

    pub fn is_named(&self) -> bool {
        self.enclosing("location").is_some_and(|each| matcher(each.head).1.starts_with(b"@"))
    }

    /// Whether the directive is one of its own.
    pub fn has(&self, directive: &Directive) -> bool {
        self.directives().any(|each| ptr::eq(each, directive))
    }

    /// Its own, in order.
    pub fn directives(&self) -> impl Iterator<Item = &'a Directive> + use<'a> {
        flatten(if let Body::Block(inner) = &self.head.body { inner } else { &[] })
    }

    pub fn own(&self, name: &str) -> &[&'a Directive] {
        self.own.get(name.as_bytes()).map_or(&[], |found| found)
    }

    /// Itself, and then the contexts around it.
    pub fn levels(&self) -> impl Iterator<Item = &Self> {
        successors(Some(self), |level| level.parent.as_deref())
    }

    pub fn enclosing(&self, kind: &str) -> Option<&Self> {
        self.levels().find(|level| level.is(kind))
    }

    /// The directives of this name that are in effect.
    pub fn setting(&self, name: &str) -> &[&'a Directive] {
        self.levels().map(|level| level.own(name)).find(|own| !own.is_empty()).unwrap_or(&[])
    }

    /// The directive of this name that is in effect, if it has this value.
    pub fn says(&self, name: &str, value: &str) -> Option<&'a Directive> {
        self.setting(name).first().copied().filter(|directive| directive.says(value))
    }

    pub fn handler(&self, phase: &str) -> Option<&'a Directive> {
        let name = format!("{phase}_by_lua");
        // A nested location does not inherit a content handler, as an `if` does.
        let is_barred = phase == "content" && self.is("location");
        if is_barred { self.own(&name) } else { self.setting(&name) }.first().copied()
    }

    /// A server is one only if it has something to serve for a path that no location takes.
    fn is_endpoint(&self) -> bool {
        if !self.is("server") {
            return !self.is("http");
        }
        let locations = self.own("location");
        let has_files = !self.setting("root").is_empty() || !self.own("try_files").is_empty();
        let takes_all = |location: &&Directive| matches!(matcher(location), (b"" | b"^~", b"/"));
        locations.is_empty() || has_files && !locations.iter().any(takes_all)
    }
}

impl Limit<'_> {
    /// Whether its scope may have a zone or a guard.
    pub fn has_rules(&self) -> bool {
        self.scope.is_none_or(|scope| scope.items() > 0)
    }

    pub fn place(&self) -> String {
        format!("{}: {}", self.call.place, self.call.function)
    }
}
