//go:build linux

package requester

import (
	"cmp"
	"context"
	_ "embed"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/trade/workload"
)

//go:embed start-node.sh
var startNode string

// launchNode puts the script in a file, because systemd would expand its variables in an argument.
// Pods outlive the agent, so only the agent is ended with the unit.
const launchNode = `printf %s "$0" >/run/berth-node.sh && exec systemd-run --no-block --unit=berth-node ` +
	`-p Restart=on-failure -p RestartSec=2 -p KillMode=process -p Delegate=yes -p TasksMax=infinity -p StandardOutput=journal+console ` +
	`/bin/sh /run/berth-node.sh "$@"`

// nodeCommand returns what starts the node agent at each boot.
func nodeCommand(agent api.Download, origin string) []string {
	return []string{"sh", "-c", launchNode, startNode, cmp.Or(agent.Base, origin), cmp.Or(agent.X8664, "none"), cmp.Or(agent.AArch64, "none")}
}

// VerifyGuest returns nil if a workload token is that of a contract's guest, and is meant for an audience.
func (r *Requester) VerifyGuest(ctx context.Context, c *api.ComputeContract, token, audience string) error {
	grant := c.Status.Grant
	grant.Audience = audience
	return workload.Verify(ctx, r.HTTP, token, grant, c.Status.Contract.Accept.URI, r.Now())
}
