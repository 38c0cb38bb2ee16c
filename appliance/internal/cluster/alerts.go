//go:build linux

package cluster

import (
	"fmt"
	"time"

	"github.com/dustin/go-humanize"
)

// alerts returns what the operator should look into, beyond what the conditions say.
func (p *pass) alerts() (alerts []string) {
	alerts = p.in.health.crashes.Alerts(time.Now(), p.cluster.Name, humanize.IBytes(uint64(p.Config().Limits.Memory)))
	if len(alerts) > 0 {
		// A cluster without members has no other reason for the pass that takes an old alert away.
		p.after(time.Minute)
	}
	if gateway := p.cluster.Spec.Gateway; p.gatewayMissing {
		alerts = append(alerts, fmt.Sprintf("its gateway %s/%s does not exist, so it keeps its last quota and rents no node: create that gateway again, "+
			"or remove spec.gateway", gateway.Namespace, gateway.Name))
	}
	return append(alerts, p.storeAlerts()...)
}
