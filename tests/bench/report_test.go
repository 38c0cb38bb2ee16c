package bench

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

// outDir is beside the images.
const outDir = "../../out/bench"

// A goal bounds a row's ratio or, if it has no baseline, its value.
type goal struct {
	AtMost  float64 `json:"atMost,omitempty"`
	AtLeast float64 `json:"atLeast,omitempty"`
}

func atMost(bound float64) goal  { return goal{AtMost: bound} }
func atLeast(bound float64) goal { return goal{AtLeast: bound} }

// used returns how much of the goal's allowance a value takes, so that up to 1 meets it.
func (g goal) used(value float64) float64 {
	if g.AtMost != 0 {
		return value / g.AtMost
	}
	return g.AtLeast / value
}

func (g goal) verdict(value float64) string {
	outcome := "met"
	if g.used(value) > 1 {
		outcome = "**missed**"
	}
	switch {
	case g.AtMost != 0:
		return fmt.Sprintf("≤ %g, %s", g.AtMost, outcome)
	case g.AtLeast != 0:
		return fmt.Sprintf("≥ %g, %s", g.AtLeast, outcome)
	}
	return ""
}

// A series has one value for each round.
type series []float64

func (s series) String() string {
	if len(s) == 0 {
		return ""
	}
	short := func(value float64) string {
		if value >= 100 {
			return fmt.Sprintf("%.0f", value)
		}
		return fmt.Sprintf("%.3g", value)
	}
	return fmt.Sprintf("%s (%s–%s)", short(rig.Median(s)), short(slices.Min(s)), short(slices.Max(s)))
}

type row struct {
	Name     string `json:"name"`
	Unit     string `json:"unit"`
	Against  string `json:"against,omitempty"`
	Goal     goal   `json:"goal,omitzero"`
	Berth    series `json:"berth"`
	Baseline series `json:"baseline,omitempty"`
	Ratio    series `json:"ratio,omitempty"`
}

// add takes one round's values.
func (r *row) add(berth, baseline float64) {
	if r.Berth = append(r.Berth, berth); r.Against != "" {
		r.Baseline, r.Ratio = append(r.Baseline, baseline), append(r.Ratio, berth/baseline)
	}
}

func (r *row) judged() series {
	if r.Against != "" {
		return r.Ratio
	}
	return r.Berth
}

type report []*row

func (r *report) row(name, unit, against string, g goal) *row {
	added := &row{Name: name, Unit: unit, Against: against, Goal: g}
	*r = append(*r, added)
	return added
}

// publish prints a table in Markdown, and writes every round's values and a plot.
func (r report) publish(b *testing.B) {
	r = slices.DeleteFunc(r, func(row *row) bool { return len(row.Berth) == 0 })
	var points strings.Builder
	fmt.Print("\n| Measure | Berth | Against | Baseline | Ratio | Goal |\n|---|---|---|---|---|---|\n")
	for _, row := range r {
		values := row.judged()
		fmt.Printf("| %s, %s | %s | %s | %s | %s | %s |\n", row.Name, row.Unit, row.Berth, row.Against, row.Baseline, row.Ratio, row.Goal.verdict(rig.Median(values)))
		if g := row.Goal; g != (goal{}) {
			label := strings.TrimSuffix(fmt.Sprintf("%s, %s / %s", row.Name, row.Unit, row.Against), " / ")
			fmt.Fprintf(&points, "%q %g %g %g\n", label, g.used(rig.Median(values)), g.used(slices.Min(values)), g.used(slices.Max(values)))
		}
	}
	text, err := json.MarshalIndent(r, "", "  ")
	rig.Check(b, err)
	rig.Check(b, os.MkdirAll(outDir, 0o755))
	rig.Check(b, os.WriteFile(filepath.Join(outDir, "figures.json"), text, 0o644))
	plot := exec.Command("gnuplot", "-", "plot.gnuplot")
	plot.Stdin, plot.Stderr = strings.NewReader("$rows << END\n"+points.String()+"END\n"), os.Stderr
	picture, err := plot.Output()
	rig.Check(b, err)
	rig.Check(b, os.WriteFile(filepath.Join(outDir, "figures.svg"), picture, 0o644))
}
