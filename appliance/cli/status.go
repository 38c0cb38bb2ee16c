package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	humanize "k8s.io/apimachinery/pkg/util/duration"

	"github.com/berth/berth/appliance/api"
)

func (a *app) statusCommand() *cobra.Command {
	cmd := command("status", "Show the daemon's state; fail unless it is ready")
	output := addOutput(cmd)
	flags := addWait(cmd, "a daemon runs and is ready")
	return withBody(cmd, func([]string) error {
		status, err := a.status(cmd, flags)
		if err != nil {
			return err
		}
		return errors.Join(output.print(cmd, status, describeDaemon(status)), notReady(status))
	})
}

func (a *app) status(cmd *cobra.Command, flags *waitFlags) (status api.Status, err error) {
	if !flags.wait {
		_, status, _, err = a.dial(cmd.Context(), cmd)
		return status, err
	}
	seen, began := false, time.Now()
	var goneSince time.Time
	err = flags.poll(cmd, func(ctx context.Context) (string, bool, error) {
		_, found, again, err := a.dial(ctx, cmd)
		switch status = found; {
		case err == nil:
			return fmt.Sprint(notReady(status)), status.Ready, nil
		case errors.Is(err, errNoDaemon):
			if goneSince.IsZero() {
				goneSince = time.Now()
			}
			// A daemon that executes itself again lets go of the lock for a moment.
			if seen && time.Since(goneSince) > 10*launchGrace {
				return "", false, errors.New("the daemon ended before it was ready: its standard error says why")
			}
			return "waiting for a daemon on " + a.stateDir, false, nil
		case again:
			seen, goneSince = true, time.Time{}
			return waitingFor(time.Since(began), err), false, nil
		case a.kubeconfig != "" && errors.As(err, new(*net.OpError)):
			return err.Error(), false, nil
		}
		return "", false, err
	})
	return status, err
}

func notReady(status api.Status) error {
	for _, check := range status.Checks {
		if !status.Ready && !check.OK {
			return fmt.Errorf("the daemon is not ready: %s: %s", check.Name, check.Detail)
		}
	}
	return nil
}

func age(since time.Time) string { return humanize.HumanDuration(time.Since(since)) }

func describeDaemon(status api.Status) (t table) {
	t.add("daemon", fmt.Sprintf("Berth %s, process %d, up %s", status.Version, status.PID, age(status.StartedAt)))
	t.add("appliance", fmt.Sprintf("%s, range %s, ports %s", status.Appliance, status.Range, status.Ports))
	t.addChecks(status.Checks)
	counts := []string{"none"}
	for i, phase := range slices.Sorted(maps.Keys(status.Clusters)) {
		counts = append(counts[:i], fmt.Sprint(status.Clusters[phase], " ", phase))
	}
	t.add("clusters", strings.Join(counts, ", "))
	if status.Spares > 0 {
		t.add("spares", fmt.Sprint(status.Spares))
	}
	if status.Backups != "" {
		t.add("backups", status.Backups)
	}
	for _, bidder := range status.Bidders {
		t.add("bidder", bidder)
	}
	for _, gateway := range status.Gateways {
		t.add("gateway", gateway)
	}
	for _, alert := range status.Alerts {
		t.add("alert", alert)
	}
	return t
}
