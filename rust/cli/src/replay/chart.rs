//! A zone's two charts, in SVG.

use indicatif::HumanCount;
use jiff::SignedDuration;
use maud::{Markup, html};

use super::least::Shape;
use super::report::{Report, ZoneReport, time};

const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 210.0;
/// The edges of the plot.
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 34.0;
const TOP: f64 = 18.0;
const BOTTOM: f64 = HEIGHT - 22.0;

/// A share of its axis, and its label.
type Tick = (f64, String);

pub fn over_time(report: &Report, zone: &ZoneReport) -> Markup {
    let step = report.step_s;
    let [first, last] = report.span_s.map(|second| second / step * step);
    let (steps, most) =
        ((last - first) / step + 1, zone.refusals.values().copied().max().unwrap_or(0));
    let (unit, width) = (round_step(most), 1.0 / steps as f64);
    let top = most.max(1).next_multiple_of(unit);
    let ys = (0..=top)
        .step_by(unit as usize)
        .map(|count| (count as f64 / top as f64, HumanCount(count).to_string()));
    let clock = match last - first {
        ..600 => "%H:%M:%S",
        600..86_400 => "%H:%M",
        86_400..1_000_000 => "%b %-d %H:%M",
        _ => "%Y-%m-%d",
    };
    let xs = (0..=steps).step_by(steps.div_ceil(4) as usize);
    let xs = xs.map(|index| {
        (index as f64 * width, time(first + index * step).strftime(clock).to_string())
    });
    let bars = html! {
        @for (&second, &count) in &zone.refusals {
            @let (left, top) = (x(((second - first) / step) as f64 * width), y(count as f64 / top as f64));
            rect x=(left) y=(top.min(BOTTOM - 1.0)) width=(x(width) - LEFT) height=((BOTTOM - top).max(1.0)) {
                title { (HumanCount(count)) " from " (time(second)) }
            }
        }
    };
    let caption = format!("Refusals in each {:#}, by UTC", SignedDuration::from_secs(step as i64));
    figure(&caption, xs.collect(), ys.collect(), bars)
}

/// Both axes are logarithmic, with a place for no clients at the bottom.
pub fn against_the_limit(zone: &ZoneReport, shape: Shape) -> Markup {
    let most =
        zone.needs.iter().copied().rfind(|&need| need < u32::MAX).max(zone.size).unwrap_or(1);
    let (x_powers, y_powers) = (most.max(1).ilog10() + 1, zone.clients.max(1).ilog10() + 2);
    let across = |limit: u32| f64::from(limit.max(1)).log10() / f64::from(x_powers);
    let up = |clients: u64| (clients as f64 * 10.0).max(1.0).log10() / f64::from(y_powers);
    let xs =
        (0..=x_powers.min(9)).step_by(x_powers.div_ceil(4) as usize).map(|power| 10u32.pow(power));
    let ys = [0].into_iter().chain((0..y_powers).map(|power| 10u64.pow(power)));

    let point = |pixel: u32| {
        let share = f64::from(pixel) / (RIGHT - LEFT);
        let limit = 10f64.powf(share * f64::from(x_powers));
        let refused = zone.needs.len()
            - zone.needs.partition_point(|&need| need < u32::MAX && f64::from(need) <= limit);
        format!("{},{} ", x(share), y(up(refused as u64)))
    };
    let curve = html! {
        polyline points=((0..=(RIGHT - LEFT) as u32).map(point).collect::<String>()) {}
        @if let Some(size) = zone.size {
            g.now {
                line x1=(x(across(size))) x2=(x(across(size))) y1=(TOP) y2=(BOTTOM) {}
                text x=(x(across(size))) y=(TOP - 6.0) text-anchor="middle" { (shape.spell(size)) }
            }
        }
    };
    let xs = xs.map(|limit| (across(limit), shape.spell(limit))).collect();
    let ys = ys.map(|clients| (up(clients), HumanCount(clients).to_string())).collect();
    figure("Clients refused at each limit", xs, ys, curve)
}

fn figure(caption: &str, xs: Vec<Tick>, ys: Vec<Tick>, plot: Markup) -> Markup {
    html! {
        figure {
            figcaption { (caption) }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) } role="img" aria-label=(caption) {
                @for (share, label) in ys {
                    line x1=(LEFT) x2=(RIGHT) y1=(y(share)) y2=(y(share)) {}
                    text x=(LEFT - 6.0) y=(y(share) + 4.0) text-anchor="end" { (label) }
                }
                @for (share, label) in xs {
                    line x1=(x(share)) x2=(x(share)) y1=(BOTTOM) y2=(BOTTOM + 4.0) {}
                    text x=(x(share)) y=(BOTTOM + 16.0) text-anchor="middle" { (label) }
                }
                (plot)
            }
        }
    }
}

/// The least of 1, 2, 5, 10 and so on of which five reach `most`.
fn round_step(most: u64) -> u64 {
    let mut steps = (0..18).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    steps.find(|step| 5 * step >= most).unwrap_or(most)
}

fn x(share: f64) -> f64 {
    ((LEFT + share * (RIGHT - LEFT)) * 10.0).round() / 10.0
}

fn y(share: f64) -> f64 {
    ((BOTTOM - share * (BOTTOM - TOP)) * 10.0).round() / 10.0
}
