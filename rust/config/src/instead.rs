//! What to write instead of spellings that people bring from elsewhere.

/// For a directive or a setting that does not exist here.
pub(crate) fn of_name(name: &[u8]) -> Option<&'static str> {
    Some(match name {
        b"ratelimitly_tenant" => "write ratelimitly_dns_srv instead",
        b"tenant" => "write dns_srv instead",
        b"ratelimitly_timeout" => "write \"ratelimitly_policy single_round unit=DURATION\" instead",
        b"timeout" => "write policy = { kind = \"single_round\", unit = \"DURATION\" } instead",
        b"service" => "a service belongs to a tracker, which a guard names with tracker=",
        b"nodelay" => "leave it out: a zone holds no request unless it has a delay",
        _ => return None,
    })
}

/// For an argument of `setting` that is not `name=value`.
pub(crate) fn of_bare_word(setting: &str, word: &[u8]) -> Option<String> {
    match setting {
        "status" if word.iter().all(u8::is_ascii_digit) => Some(format!(
            "write limited={0}, and likewise shed={0} and unavailable={0} if you mean those too",
            word.escape_ascii()
        )),
        _ => of_name(word).map(String::from),
    }
}
