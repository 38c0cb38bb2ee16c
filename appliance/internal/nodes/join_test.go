//go:build linux

package nodes

import (
	"encoding/hex"
	"net/http"
	"strings"
	"testing"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/appliance/internal/trade/workload"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/internal/refusal"
)

// status returns the HTTP status with which the hub answers a join.
func status(_ wire.Place, err error) int {
	if refused := refusal.As(err); refused != nil {
		return refused.Status
	} else if err != nil {
		return http.StatusServiceUnavailable
	}
	return http.StatusOK
}

func TestJoinToken(t *testing.T) {
	inWorld(t, nil, func(w *world) {
		ctx := w.t.Context()
		issue := func(name string) wire.Join {
			issued, err := w.Tokens.Issue(ctx, w.key, api.NodeTokenRequest{Name: name})
			check(w.t, err)
			secret, err := hex.DecodeString(strings.Split(issued.Token, ".")[1])
			check(w.t, err)
			return wire.Join{Secret: secret}
		}
		want := func(what string, key byte, join wire.Join, want int) {
			if got := status(w.joins(surroundings{}).Join(ctx, link.Key{key}, join)); got != want {
				w.t.Errorf("%s gets %d, want %d", what, got, want)
			}
		}
		desk, unused := issue("desk"), issue("unused")
		for _, request := range []api.NodeTokenRequest{{Name: "desk"}, {Name: "Desk!"}, {TTLSeconds: -1}, {TTLSeconds: 86401}} {
			if _, err := w.Tokens.Issue(ctx, w.key, request); !apierrors.IsBadRequest(err) {
				w.t.Errorf("%+v ends with %v", request, err)
			}
		}
		want("a token", 1, desk, http.StatusOK)
		want("the same machine again", 1, desk, http.StatusOK)
		want("another machine", 2, desk, http.StatusForbidden)
		want("a wrong token", 3, wire.Join{Secret: []byte("wrong")}, http.StatusForbidden)
		w.elapse(2 * time.Hour)
		want("an expired token", 4, unused, http.StatusForbidden)
		if joined, expired := w.claim("desk").Phase(), w.claim("unused").Phase(); joined != api.ClaimJoining || expired != api.ClaimFailed {
			w.t.Errorf("the claims are %s and %s", joined, expired)
		}
	})
}

func TestGuestJoin(t *testing.T) {
	inWorld(t, nil, func(w *world) {
		w.change(func(c *api.Cluster) { c.Spec.Nodes.Min = 1 })
		w.elapse(time.Second)
		want := func(what, node string, errVerify error, want int) {
			join := wire.Join{Cluster: w.cluster.Status.Instance, Node: node}
			if got := status(w.joins(surroundings{errVerify: errVerify}).Join(w.t.Context(), link.Key{1}, join)); got != want {
				w.t.Errorf("%s gets %d, want %d", what, got, want)
			}
		}
		name := w.onlyContract().Spec.VMName
		want("a guest before its contract is Held", name, nil, http.StatusServiceUnavailable)
		w.award(w.onlyContract())
		want("an unknown node", "other", nil, http.StatusForbidden)
		want("a wrong token", name, workload.ErrToken, http.StatusForbidden)
		want("a token whose issuer refuses a request", name, refusal.New(http.StatusNotFound, "no keys"), http.StatusServiceUnavailable)
		want("the guest", name, nil, http.StatusOK)
	})
}
