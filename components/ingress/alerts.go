package ingress

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
)

// maxAlerts keeps one cause, such as a closed port, from filling the status with every name.
const maxAlerts = 5

// sources are those whose sites are open.
type sources struct {
	mu   sync.Mutex
	open map[source]bool
}

// A listed source is among the open ones for as long as it is kept.
type listed struct {
	source
	among *sources
}

func (l listed) keep(ctx context.Context) {
	l.among.mu.Lock()
	l.among.open[l.source] = true
	l.among.mu.Unlock()
	l.source.keep(ctx)
	l.among.mu.Lock()
	defer l.among.mu.Unlock()
	delete(l.among.open, l.source)
}

// Alerts tell the operator which certificates are missing, or are running out and not being renewed.
func (f *Fronts) Alerts() (alerts []string) {
	f.sources.mu.Lock()
	open := slices.Collect(maps.Keys(f.sources.open))
	f.sources.mu.Unlock()
	for _, s := range open {
		if alert := s.alert(); alert != "" {
			alerts = append(alerts, alert)
		}
	}
	slices.Sort(alerts)
	if alerts = slices.Compact(alerts); len(alerts) > maxAlerts {
		alerts = append(alerts[:maxAlerts], fmt.Sprintf("%d more certificates have a problem: the daemon's log names them", len(alerts)-maxAlerts))
	}
	return alerts
}
