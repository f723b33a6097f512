//! A line chart of the sweep: a panel for each mix of keys, and a line for each store.

use std::fmt::{Error, Write};

use crate::Results;
use crate::scenarios::{Contender, SWEEP_CALLERS};

const PANEL_LEFT: f64 = 56.0;
const PANEL_PITCH: f64 = 370.0;
const PANEL_WIDTH: f64 = 300.0;
const PANEL_BOTTOM: f64 = 270.0;
const PANEL_HEIGHT: f64 = 200.0;

/// Two lines are dashed, so that the chart can be read without its colours.
const LINES: [(Contender, &str); 4] = [
    (Contender::Synced, r##"stroke="#1f6feb""##),
    (Contender::ClaimsSynced, r##"stroke="#1f6feb" stroke-dasharray="7 4""##),
    (Contender::RedisAlways, r##"stroke="#d1440c""##),
    (Contender::RocksDb, r##"stroke="#57606a" stroke-dasharray="2 3""##),
];

fn line(svg: &mut String, style: &str, points: &[(f64, f64)]) -> Result<(), Error> {
    let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.0},{y:.0}")).collect();
    writeln!(svg, r#"<polyline points="{}" fill="none" {style}/>"#, points.join(" "))
}

fn text(svg: &mut String, (x, y): (f64, f64), anchor: &str, text: &str) -> Result<(), Error> {
    writeln!(svg, r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}">{text}</text>"#)
}

fn power_of_ten(exponent: u32) -> String {
    match exponent {
        ..3 => 10u32.pow(exponent).to_string(),
        3..6 => format!("{}k", 10u32.pow(exponent - 3)),
        6.. => format!("{}M", 10u32.pow(exponent - 6)),
    }
}

fn panel(svg: &mut String, left: f64, results: &Results) -> Result<(), Error> {
    let exponents = results
        .iter()
        .flat_map(|(_, figures)| figures)
        .map(|(_, measured)| (measured.per_second as u64).max(1).ilog10());
    let lowest = exponents.clone().min().unwrap_or(0);
    let highest = exponents.max().unwrap_or(0) + 1;
    let y = |exponent: f64| {
        PANEL_BOTTOM - (exponent - f64::from(lowest)) / f64::from(highest - lowest) * PANEL_HEIGHT
    };
    let most_callers = f64::from(SWEEP_CALLERS[SWEEP_CALLERS.len() - 1].count());
    let x = |callers: u32| left + f64::from(callers).log(most_callers) * PANEL_WIDTH;

    let middle = left + PANEL_WIDTH / 2.0;
    text(svg, (middle, PANEL_BOTTOM - PANEL_HEIGHT - 12.0), "middle", results[0].0.what)?;
    text(svg, (middle, PANEL_BOTTOM + 36.0), "middle", "callers")?;
    for callers in SWEEP_CALLERS.map(|callers| callers.count()) {
        text(svg, (x(callers), PANEL_BOTTOM + 18.0), "middle", &callers.to_string())?;
    }
    for exponent in lowest..=highest {
        let y = y(exponent.into());
        line(svg, r##"stroke="#d8dee4""##, &[(left, y), (left + PANEL_WIDTH, y)])?;
        text(svg, (left - 8.0, y + 4.0), "end", &power_of_ten(exponent))?;
    }
    for (contender, style) in LINES {
        let points = results.iter().filter_map(|(scenario, figures)| {
            let measured = contender.among(figures)?;
            Some((x(scenario.callers.count()), y(measured.per_second.log10())))
        });
        line(svg, &format!(r#"{style} stroke-width="2""#), &points.collect::<Vec<_>>())?;
    }
    Ok(())
}

pub fn draw(results: &Results) -> Result<String, Error> {
    let (mut body, mut y) = (String::new(), PANEL_BOTTOM + 42.0);
    for (index, results) in (0..).zip(results.chunk_by(|(a, _), (b, _)| a.mix == b.mix)) {
        panel(&mut body, PANEL_LEFT + f64::from(index) * PANEL_PITCH, results)?;
    }
    for (contender, style) in LINES {
        if results.iter().any(|(_, figures)| contender.among(figures).is_some()) {
            y += 20.0;
            let sample = [(PANEL_LEFT, y - 4.0), (PANEL_LEFT + 30.0, y - 4.0)];
            line(&mut body, &format!(r#"{style} stroke-width="2""#), &sample)?;
            text(&mut body, (PANEL_LEFT + 38.0, y), "start", contender.name())?;
        }
    }
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="750" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="28" font-size="15" font-weight="bold">Requests a second (logarithmic; each panel has its own scale)</text>
{body}</svg>
"##,
        y + 16.0
    ))
}
