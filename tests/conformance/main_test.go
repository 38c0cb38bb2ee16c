//go:build linux && conformance

// Package conformance runs Kubernetes' conformance suite against clusters of the built binary. It needs the tag
// conformance, and what build.sh makes.
package conformance

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/berth/berth/tests/internal/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// A serial test needs a cluster to itself, and mostly waits. So each part has its own, and the two run side by side.
func TestConformance(t *testing.T) {
	focus, err := regexp.Compile(os.Getenv("BERTH_TEST_FOCUS"))
	rig.Check(t, err)
	parallel := part{name: "parallel", labels: "Conformance && !Serial", processes: 8, focus: focus}
	serial := part{name: "serial", labels: "Conformance && Serial", processes: 1, focus: focus}
	for _, name := range listTests(t) {
		switch {
		case !focus.MatchString(name):
		case strings.Contains(name, "[Serial]"):
			serial.tests++
		default:
			parallel.tests++
		}
	}
	if parallel.tests+serial.tests == 0 {
		t.Fatalf("no conformance test's name matches %q", focus)
	}
	for _, p := range []part{parallel, serial} {
		if p.tests == 0 {
			continue
		}
		t.Run(p.name, func(t *testing.T) {
			t.Parallel()
			out := inProject(t, "out/conformance", p.name)
			rig.Check(t, os.RemoveAll(out))
			rig.Check(t, os.MkdirAll(out, 0o755))
			p.run(startCluster(t, out), out)
		})
	}
}

// inProject returns an absolute path, since ginkgo changes its directory.
func inProject(t testing.TB, elements ...string) string {
	path, err := filepath.Abs(filepath.Join("../..", filepath.Join(elements...)))
	rig.Check(t, err)
	return path
}

// built returns the path of a file that build.sh has made.
func built(t testing.TB, name string) string { return inProject(t, ".tools/conformance", name) }

// startCluster returns one with Berth's default settings and two nodes, which pull from a registry of stand-ins.
// When the test ends, it copies the logs to out.
func startCluster(t *testing.T, out string) *rig.Cluster {
	net := rig.NewInternet(t)
	h := net.Connect(rig.NewHost(t))
	mirror := serveImages(net.Connect(rig.NewHost(t)), "11.0.2.2:5000", out)
	d := h.Serve(fmt.Sprintf("{links: {addresses: [11.0.1.2]}, nodes: {mirrors: {registry.k8s.io: [%q]}}}", mirror))
	c := h.Create("conformance", "--version", strings.TrimPrefix(strings.TrimSpace(askSuite(t, "--version")), "v"))
	t.Cleanup(func() {
		rig.Check(t, os.WriteFile(filepath.Join(out, "daemon.log"), []byte(d.Log()), 0o644))
		for _, member := range []string{"apiserver", "controller-manager", "scheduler"} {
			log := h.Berth("cluster", "logs", c.Name, member)
			rig.Check(t, os.WriteFile(filepath.Join(out, member+".log"), []byte(log), 0o644))
		}
	})
	nodes := []string{"left", "right"}
	for _, name := range nodes {
		m := rig.NewMachine(net.Connect(rig.NewHost(t)))
		t.Cleanup(func() {
			m.Kill()
			logs, err := filepath.Glob(filepath.Join(m.Dir, "var/log/berth-node/*"))
			rig.Check(t, err)
			m.Output(m.Command("install", append([]string{"-D", "--mode=644", "--target-directory", filepath.Join(out, name), filepath.Join(m.Dir, "agent.log")}, logs...)...))
		})
		c.Join(m, name)
	}
	for _, name := range nodes {
		c.AwaitNode(name)
	}
	return c
}
