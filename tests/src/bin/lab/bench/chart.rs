//! Bar charts of the main tables. They have no background, and colours that suit a light or a dark one.

use svg::{
    Document,
    node::element::{Group, Line, Rectangle, Text},
};

use super::{
    figures::{Series, Table, number},
    names::{NO_BALANCER, label},
};

const INK: &str = "#76808c";
const OURS: &str = "#2f81f7";
const OTHERS: &str = "#8c959f";

const PANEL: f64 = 480.0;
const LABELS: f64 = 155.0;
const BARS: f64 = 140.0;
/// Where the ratios end.
const RATIOS: f64 = 460.0;
const LINE: f64 = 20.0;

/// Two panels abreast. `None` if no table is for the chart.
pub(super) fn draw(tables: &[Table], setting: &str) -> Option<String> {
    let tables: Vec<_> = tables.iter().filter(|table| table.is_charted).collect();
    let mut document =
        Document::new().set("font-family", "sans-serif").set("font-size", 12).set("fill", INK);
    let mut top = 0.0;
    for pair in tables.chunks(2) {
        let mut tallest = 0.0;
        for (table, left) in pair.iter().zip([0.0, PANEL]) {
            let (panel, height) = panel(table);
            document = document.add(panel.set("transform", format!("translate({left} {top})")));
            tallest = height.max(tallest);
        }
        top += tallest;
    }
    let key = "Medians, with their 95% intervals as lines. On the right, the ratio to no balancer and its interval.";
    for line in [key, setting] {
        document = document.add(text(line, 0.0, top + LINE / 2.0).set("font-size", 10));
        top += 0.75 * LINE;
    }
    let size = (0.0, 0.0, 2.0 * PANEL, top + LINE / 2.0);
    let document = document.set("viewBox", size).set("width", size.2);
    (!tables.is_empty()).then(|| format!("{document}\n"))
}

/// Also returns its height.
fn panel(table: &Table) -> (Group, f64) {
    let ends = |row: &Series| row.estimate().interval().unwrap_or((row.median(), row.median()));
    let largest = table.rows.iter().map(|row| ends(row).1).fold(f64::MIN_POSITIVE, f64::max);
    let baseline = table.baselines.iter().find(|baseline| baseline.name == NO_BALANCER);
    let length = |value: f64| (BARS * value / largest).round();
    let title = text(&format!("{} ({})", table.title, table.unit), 0.0, LINE / 2.0);
    let mut panel = Group::new().add(title.set("font-size", 13).set("font-weight", "bold"));
    let mut middle = 1.5 * LINE;
    for row in &table.rows {
        let (low, high) = ends(row);
        let (low, high) = (LABELS + length(low), LABELS + length(high));
        let is_ours = row.name.starts_with("apilb");
        let bar = Rectangle::new()
            .set("x", LABELS)
            .set("y", middle - 7.0)
            .set("width", length(row.median()))
            .set("height", 14)
            .set("fill", if is_ours { OURS } else { OTHERS })
            .set("fill-opacity", if is_ours { "1" } else { "0.5" });
        let interval =
            Line::new().set("x1", low).set("x2", high).set("y1", middle).set("y2", middle);
        panel = panel
            .add(text(label(&row.name), LABELS - 8.0, middle).set("text-anchor", "end"))
            .add(bar)
            .add(interval.set("stroke", INK).set("stroke-width", 2))
            .add(text(&number(row.median()), high + 6.0, middle));
        if let Some(baseline) = baseline.filter(|baseline| baseline.name != row.name) {
            let ratio = text(&row.over(baseline).to_string(), RATIOS, middle);
            panel = panel.add(ratio.set("text-anchor", "end").set("font-size", 11));
        }
        middle += LINE;
    }
    (panel, middle + LINE / 2.0)
}

fn text(words: &str, x: f64, middle: f64) -> Text {
    Text::new(words).set("x", x).set("y", middle + 4.0)
}
