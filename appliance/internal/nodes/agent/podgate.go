//go:build linux

package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/podnet"
	"github.com/berth/berth/internal/sleep"
)

const (
	checkInterval = 3 * time.Second
	// maxFailedChecks outlasts a firewall's reload, and Docker's start.
	maxFailedChecks = 3
	gateStep        = "checking the pod network"
)

// A podGate keeps the CNI configuration in place for as long as the pod network works. Without that file the kubelet
// reports the node as not ready.
type podGate struct {
	path     string
	config   []byte
	probe    *podnet.Probe
	policies *podnet.Policies
	report   *report

	open     bool
	failures int
	warning  string
}

func (g *podGate) keep(ctx context.Context) {
	for ; ctx.Err() == nil; sleep.For(ctx, checkInterval) {
		// An agent that stops closes its ports, which is no reason to shut the gate.
		if fault := g.check(); ctx.Err() != nil {
			return
		} else if err := g.follow(fault); err != nil {
			g.report.failing(gateStep, err)
		}
	}
}

// check returns what makes the node unfit for pods, and reports lesser faults as its warning.
func (g *podGate) check() (fault error) {
	warning := ""
	for _, err := range []error{g.probe.Check(), g.policies.Err()} {
		if errors.Is(err, podnet.ErrNoWayOut) || errors.Is(err, podnet.ErrTooManyRules) {
			warning = err.Error()
		} else if fault == nil {
			fault = err
		}
	}
	if warning != g.warning {
		g.warning = warning
		g.report.edit(func(r *wire.Report) { r.Warning = warning })
	}
	return fault
}

func (g *podGate) follow(fault error) error {
	if fault != nil {
		if g.failures++; g.failures < maxFailedChecks && g.open {
			return nil
		}
		g.open = false
		return errors.Join(fault, os.RemoveAll(g.path))
	}
	if g.failures = 0; !g.open {
		if err := writeFile(g.path, g.config); err != nil {
			return fmt.Errorf("write the CNI configuration: %w", err)
		}
		g.open = true
	}
	g.report.doing(gateStep, "")
	return nil
}
