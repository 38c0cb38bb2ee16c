//go:build linux

package requester

import (
	_ "embed"

	"github.com/berth/berth/components/atproto/market"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/programs"
)

//go:embed dumbpipe.sh
var runDumbpipe string

// tunnelAddress is where a guest finds a requester that has an iroh endpoint. Only root can open a port below 1024,
// so no other user of the guest can collect the token that is sent there.
const tunnelAddress = "127.0.0.1:1021"

// launchDumbpipe puts the script in a file, because systemd would expand its variables in an argument.
const launchDumbpipe = `printf %s "$0" >/run/$unit.sh && exec systemd-run --no-block --unit=$unit -p Restart=always -p RestartSec=2 ` +
	`-p StandardOutput=journal+console /bin/bash /run/$unit.sh "$@"`

// sshCommand returns what makes a guest's sshd reachable at each boot: Berth's link if the bidder offers that, or else dumbpipe.
func sshCommand() []string {
	return dumbpipeCommand("if " + link.GuestHasLink + "; then exec " + link.GuestCommand + "; fi; unit=berth-iroh; " + launchDumbpipe)
}

func dumbpipeCommand(launch string, args ...string) []string {
	x86, arm := programs.DumbpipeArchives()["x86_64"], programs.DumbpipeArchives()["aarch64"]
	return append([]string{"sh", "-c", launch, runDumbpipe, x86.URL, x86.SHA256, arm.URL, arm.SHA256}, args...)
}

// originInGuest returns where a guest finds a requester's origin, and the commands that each of its boots needs for that.
func originInGuest(origin string) (string, [][]string) {
	if endpoint := market.EndpointAt(origin); endpoint.Kind == market.EndpointIroh {
		return "http://" + tunnelAddress, [][]string{dumbpipeCommand("unit=berth-requester; "+launchDumbpipe, tunnelAddress, endpoint.Address)}
	}
	return origin, nil
}
