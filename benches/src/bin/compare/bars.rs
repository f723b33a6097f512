//! A bar chart of the fully durable stores on fresh keys.

use std::fmt::{Error, Write};

use crate::Results;
use crate::scenarios::Contender;

const BAR_X: f64 = 250.0;
const BAR_WIDTH_MAX: f64 = 420.0;
const ROW_HEIGHT: u32 = 22;

pub fn draw(results: &Results) -> Result<String, Error> {
    let (mut body, mut y) = (String::new(), 30);
    for (scenario, figures) in results.iter().filter(|(scenario, _)| scenario.is_headline()) {
        let lossy = [
            Contender::Relaxed,
            Contender::RedisEverySecond,
            Contender::Ceiling,
            Contender::UnsyncedCeiling,
        ];
        let durable: Vec<_> =
            figures.iter().filter(|(contender, _)| !lossy.contains(contender)).collect();
        let fastest = durable.iter().map(|(_, measured)| measured.per_second).fold(1.0, f64::max);
        y += ROW_HEIGHT + 10;
        writeln!(body, r#"<text x="12" y="{y}" font-weight="bold">{}</text>"#, scenario.callers)?;
        for (contender, measured) in durable {
            y += ROW_HEIGHT;
            let width = (measured.per_second / fastest * BAR_WIDTH_MAX).max(1.0);
            let colour = if *contender == Contender::Synced { "#1f6feb" } else { "#a8b1bb" };
            writeln!(body, r#"<text x="12" y="{y}">{}</text>"#, contender.name())?;
            writeln!(
                body,
                r#"<rect x="{BAR_X}" y="{}" width="{width:.0}" height="16" fill="{colour}"/>"#,
                y - 13
            )?;
            writeln!(
                body,
                r#"<text x="{:.0}" y="{y}">{:.0}</text>"#,
                BAR_X + width + 6.0,
                measured.per_second
            )?;
        }
    }
    Ok(format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="750" height="{}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="28" font-size="15" font-weight="bold">Durable requests a second (claim + complete; each group has its own scale)</text>
{body}</svg>
"##,
        y + 18
    ))
}
