//go:build linux

package boot

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/api/client"
	"github.com/berth/berth/init/internal/console"
	"github.com/berth/berth/init/internal/paths"
	"github.com/berth/berth/internal/fsutil"
	"github.com/berth/berth/internal/sleep"
)

// checkPause is long because the daemon's checks query its database. Clusters are watched, and show at once.
const checkPause = 30 * time.Second

// watchDaemon keeps the console's view of the daemon fresh.
func (m *machine) watchDaemon(ctx context.Context) {
	for sleep.For(ctx, time.Second) {
		// The supervisor knows better why a daemon is away.
		_ = m.safely(func() error { return m.follow(ctx) })
		m.board.update(func(f *facts) { f.daemon = daemonFacts{} })
	}
}

// follow returns when the daemon goes away.
func (m *machine) follow(ctx context.Context) error {
	daemon, err := client.New(paths.AdminKubeconfig)
	if err != nil {
		return err
	}
	var seen daemonFacts
	if seen.bidders, seen.problems, err = checkDaemon(ctx, daemon); err != nil {
		return err
	}
	// A watch with no version starts with every cluster that exists.
	changes, err := daemon.Watch(ctx, &api.ClusterList{})
	if err != nil {
		return err
	}
	defer changes.Stop()
	seen.answers = true
	clusters := map[string]console.Cluster{}
	for tick := time.Tick(checkPause); ; {
		m.board.update(func(f *facts) { f.daemon = seen })
		select {
		case <-tick:
			if seen.bidders, seen.problems, err = checkDaemon(ctx, daemon); err != nil {
				seen.problems = []string{fmt.Sprintf("The daemon does not answer: %v.", err)}
			}
		case change := <-changes.ResultChan():
			c, ok := change.Object.(*api.Cluster)
			if !ok {
				return apierrors.FromObject(change.Object)
			}
			key, line := c.Namespace+"/"+c.Name, console.Cluster{Name: c.Name, Phase: string(c.Phase()), URL: c.Status.URL}
			if clusters[key].Phase != line.Phase {
				m.log.Info("a cluster changed", "cluster", key, "phase", line.Phase, "uptime", uptime())
			}
			if clusters[key] = line; change.Type == watch.Deleted {
				delete(clusters, key)
			}
			seen.clusters = slices.SortedFunc(maps.Values(clusters), func(a, b console.Cluster) int {
				return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.URL, b.URL))
			})
		}
	}
}

func checkDaemon(ctx context.Context, daemon *client.Client) (bidders, problems []string, err error) {
	ctx, cancel := context.WithTimeout(ctx, checkPause)
	defer cancel()
	status, err := daemon.Daemon(ctx)
	for _, check := range status.Checks {
		if !check.OK {
			problems = append(problems, check.Name+": "+check.Detail)
		}
	}
	// The console has its own already, and more recent ones.
	own := strings.Split(fsutil.Attribute(api.MachineAlertsFile), "\n")
	return status.Bidders, append(problems, slices.DeleteFunc(status.Alerts, func(alert string) bool { return slices.Contains(own, alert) })...), err
}
