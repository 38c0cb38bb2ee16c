//go:build linux

package requester

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/internal/nodes/wire"
)

// A bidder ends a guest whose address changes with a boot.
func TestScriptAndAgentReportTheSameAddress(t *testing.T) {
	if !strings.Contains(startNode, "echo "+wire.GuestAddress+" >") {
		t.Errorf("start-node.sh does not write %s", wire.GuestAddress)
	}
}
