//! The report as one page, which has no script and loads nothing. maud escapes all that is spliced in.

use indicatif::HumanCount;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::report::{Report, ZoneReport};
use super::{chart, text};
use crate::terminal::escape;

pub fn of(report: &Report) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "Replay of scope " (escape(&report.scope)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (escape(&text::verdict(report))) }
                p.notes {
                    (text::span(report))
                    @for note in report.notes.iter().cloned().chain(text::unmatched(report)) { " " (escape(&note)) }
                }
                @for (name, zone) in &report.zones { (section(report, name, zone)) }
                @if let Some(skipped) = text::skipped(report) {
                    p { (skipped) }
                    ul { @for sample in &report.skipped_samples { li { code { (escape(sample)) } } } }
                }
            }
        }
    };
    page.into_string()
}

fn section(report: &Report, name: &str, zone: &ZoneReport) -> Markup {
    html! {
        section {
            h2 { (escape(&text::heading(name, zone))) }
            p { (text::refused(zone)) }
            @if zone.clients > 0 {
                p { (text::least(zone)) }
                .charts {
                    (chart::over_time(report, zone))
                    @if let Some(shape) = zone.shape { (chart::against_the_limit(zone, shape)) }
                }
                table {
                    tr { th { "Client" } th { "Refused" } th { "Requests" } th { "Would need" } }
                    @for client in &zone.worst {
                        tr {
                            td { code title=(client.id) { (escape(&client.bucket)) } }
                            td { (HumanCount(client.refused)) }
                            td { (HumanCount(client.requests)) }
                            td { (client.least.as_deref().unwrap_or(text::NO_LIMIT)) }
                        }
                    }
                }
            }
        }
    }
}
