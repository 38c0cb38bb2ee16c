//go:build linux && conformance

package conformance

import (
	"encoding/xml"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/berth/berth/tests/internal/rig"
)

// askSuite returns what the suite's program prints for a flag that needs no cluster.
func askSuite(t testing.TB, flag string) string {
	output, err := exec.Command(built(t, "bin/e2e.test"), flag).Output()
	if err != nil {
		t.Fatalf("e2e.test %s: %v: run make conformance-tools", flag, err)
	}
	return string(output)
}

// listTests returns the names in Kubernetes' conformance.yaml, which the suite's program carries.
func listTests(t testing.TB) (names []string) {
	var tests []struct{ Codename string }
	rig.Check(t, yaml.Unmarshal([]byte(askSuite(t, "--list-conformance-tests")), &tests))
	for _, test := range tests {
		names = append(names, test.Codename)
	}
	return names
}

// A part is one run of ginkgo.
type part struct {
	name string
	// labels and focus pick its tests.
	labels string
	focus  *regexp.Regexp
	// tests is how many of those conformance.yaml has.
	tests     int
	processes int
}

func (p part) run(c *rig.Cluster, out string) {
	t := c.T
	log, err := os.Create(filepath.Join(out, "ginkgo.log"))
	rig.Check(t, err)
	defer log.Close()
	t.Logf("running %d tests: see %s", p.tests, log.Name())
	ginkgo := c.Command(built(t, "bin/ginkgo"), "--no-color", "-v", "--silence-skips", "--timeout=150m",
		fmt.Sprint("--procs=", p.processes), "--label-filter="+p.labels, "--focus="+p.focus.String(), built(t, "bin/e2e.test"),
		"--", "--provider=skeleton", "--kubeconfig="+c.Kubeconfig, "--kubectl-path="+rig.Program("kubectl"), "--report-dir="+out, "--disable-log-dump")
	ginkgo.Stdout, ginkgo.Stderr = log, log
	c.Start(ginkgo)
	if err := ginkgo.Wait(); err != nil {
		t.Errorf("ginkgo: %v", err)
	}
	p.checkReport(t, filepath.Join(out, "junit_01.xml"))
}

// checkReport counts, since ginkgo is content with a test that skips itself.
func (p part) checkReport(t testing.TB, path string) {
	var report struct {
		Cases []struct {
			Name   string `xml:"name,attr"`
			Status string `xml:"status,attr"`
		} `xml:"testsuite>testcase"`
	}
	text, err := os.ReadFile(path)
	rig.Check(t, err)
	rig.Check(t, xml.Unmarshal(text, &report))
	// The report also has the suite's own steps, and the tests that were not picked.
	var passed, failed int
	for _, result := range report.Cases {
		switch {
		case !strings.Contains(result.Name, "[Conformance]") || result.Status == "skipped":
		case result.Status == "passed":
			passed++
		default:
			failed++
			t.Errorf("%s: %s", result.Status, result.Name)
		}
	}
	t.Logf("%d passed and %d failed", passed, failed)
	if passed+failed != p.tests {
		t.Errorf("%d tests ran, and conformance.yaml has %d", passed+failed, p.tests)
	}
}
