//! The report in words, for a terminal. The page uses the same sentences.

use indicatif::HumanCount;

use super::report::{Report, ZoneReport};

pub const NO_LIMIT: &str = "none";

pub fn lines(report: &Report) -> Vec<String> {
    let mut lines = vec![span(report), verdict(report)];
    lines.extend(report.notes.iter().cloned().chain(unmatched(report)).chain(skipped(report)));
    lines.extend(report.skipped_samples.iter().map(|sample| format!("  {sample}")));
    for (name, zone) in &report.zones {
        lines.extend([String::new(), heading(name, zone), format!("  {}", refused(zone))]);
        if zone.clients == 0 {
            continue;
        }
        lines.push(format!("  {}", least(zone)));
        lines.push(format!("  {:>10} {:>10} {:>14}  CLIENT", "REFUSED", "REQUESTS", "WOULD NEED"));
        for client in &zone.worst {
            let [refused, requests] =
                [client.refused, client.requests].map(|it| HumanCount(it).to_string());
            let least = client.least.as_deref().unwrap_or(NO_LIMIT);
            lines.push(format!("  {refused:>10} {requests:>10} {least:>14}  {}", client.bucket));
        }
    }
    lines
}

pub fn span(Report { from, to, .. }: &Report) -> String {
    format!("The logs run from {from} to {to}.")
}

pub fn verdict(report: &Report) -> String {
    format!(
        "Scope {} would have refused {}.",
        report.scope,
        share(report.refused, report.requests, "requests")
    )
}

pub fn unmatched(report: &Report) -> Option<String> {
    (report.unmatched > 0)
        .then(|| format!("Requests for other paths: {}.", HumanCount(report.unmatched)))
}

pub fn skipped(report: &Report) -> Option<String> {
    (report.skipped > 0)
        .then(|| format!("Lines that did not parse: {}. The first:", HumanCount(report.skipped)))
}

pub fn heading(name: &str, zone: &ZoneReport) -> String {
    format!(
        "Zone {name}{}",
        zone.limit.as_ref().map_or(String::new(), |limit| format!(", at {limit}"))
    )
}

pub fn refused(zone: &ZoneReport) -> String {
    let clients = share(zone.clients_refused, zone.clients, "clients");
    match zone.requests {
        0 => "It applies to none of the requests.".into(),
        all => format!("It refuses {}, from {clients}.", share(zone.refused, all, "requests")),
    }
}

pub fn least(zone: &ZoneReport) -> String {
    if zone.shape.is_none() {
        return "Its clients' rates have several windows, so no one number holds for them all."
            .into();
    }
    let spell = |index: usize| zone.least[index].as_deref().unwrap_or("a larger burst");
    format!(
        "For no refusal, 99% of its clients need {}, 99.9% need {}, and all need {}.",
        spell(0),
        spell(1),
        spell(2)
    )
}

fn share(part: u64, whole: u64, things: &str) -> String {
    let percent = 100.0 * part as f64 / whole.max(1) as f64;
    let digits = if part == 0 { 0 } else { (1.0 - percent.log10().floor()).max(0.0) as usize };
    format!("{} of {} {things} ({percent:.digits$}%)", HumanCount(part), HumanCount(whole))
}
