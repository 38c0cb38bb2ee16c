//go:build linux

package agent

import (
	"context"
	"crypto/ed25519"
	"encoding/json"
	"path/filepath"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
)

// What the daemon gives a node that it runs on its own machine.
const (
	localProgramsDir = "/opt/berth/node"
	// LocalRuntimeDir has the runtime.
	LocalRuntimeDir = localProgramsDir + "/" + runtimeName
	// LocalLayersDir is the same directory on all local nodes, and has their images' layers.
	LocalLayersDir = "/layers"
	// LocalLinkAddress leads to the appliance's link, and LocalProxyAddress is the HTTP proxy for pulls.
	LocalLinkAddress  = "127.0.0.1:10245"
	LocalProxyAddress = "127.0.0.1:10246"
)

// LocalKubernetesDir returns where a local node has a version's programs.
func LocalKubernetesDir(version string) string { return localProgramsDir + "/kubernetes-" + version }

// JoinLocal writes the identity of a local node, whose /var is in a directory of the host's.
func JoinLocal(dir string, key ed25519.PrivateKey, ticket link.Ticket, place wire.Place) error {
	text, _ := json.Marshal(identity{Format: identityFormat, Seed: key.Seed(), Ticket: ticket.String(), Place: &place, Own: true, Local: true}) // nothing in it can fail
	return writeFile(filepath.Join(dir, identityFile), text)
}

// StopVolumes ends the node's volumes, whose I/O then fails.
func StopVolumes(ctx context.Context) { volumeMounts().Devices.StopAll(ctx) }

func localContainerdEnv(node string) []string {
	return []string{"HTTP_PROXY=http://" + LocalProxyAddress, "HTTPS_PROXY=http://" + LocalProxyAddress, "BERTH_LAYERS=" + filepath.Join(LocalLayersDir, "nodes", node)}
}
