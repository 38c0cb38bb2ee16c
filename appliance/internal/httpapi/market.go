//go:build linux

package httpapi

import (
	"context"
	"encoding/json"
	"net"
	"net/http"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apiserver/pkg/util/flushwriter"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/internal/duplex"
)

// Vouches keeps the DIDs that a bidder or a requester trusts.
type Vouches interface {
	Vouches(ctx context.Context, app string) (api.VouchList, error)
	SetVouch(ctx context.Context, app, subject string, vouch bool) (api.VouchList, error)
}

// Inspector looks at the market through this appliance's apps.
type Inspector interface {
	Offers(ctx context.Context, requester string) (api.OfferList, error)
	Check(ctx context.Context, app string) (api.AppCheckList, error)
}

// Guests are those that this appliance's bidders run.
type Guests interface {
	EndGuests() (count int, err error)
	// GuestLog returns the log of the only guest whose id starts with prefix.
	GuestLog(prefix string) (path string, ok bool)
}

// Secrets keeps the files and the SSH key of each guest that this appliance rents.
type Secrets interface {
	Prepare(ctx context.Context, contract types.NamespacedName, secrets api.ContractSecrets) (api.SSHKey, error)
	SSHKey(context.Context, *api.ComputeContract) (api.SSHKey, error)
}

// MarketRoutes are about vouches, offers, the guests that are sold, and those that are rented.
type MarketRoutes struct {
	Objects   client.Reader
	Vouches   Vouches
	Inspector Inspector
	Guests    Guests
	Secrets   Secrets
	// DialSSH returns a stream to the sshd of a rented guest.
	DialSSH func(context.Context, *api.ComputeContract) (net.Conn, error)
}

func (m MarketRoutes) register(mux *http.ServeMux) {
	const contractPath = "/namespaces/{namespace}/computecontracts/{name}"
	mux.Handle("GET /vouches", answer(func(r *http.Request) (api.VouchList, error) {
		return m.Vouches.Vouches(r.Context(), r.URL.Query().Get("app"))
	}))
	setVouch := answer(func(r *http.Request) (api.VouchList, error) {
		return m.Vouches.SetVouch(r.Context(), r.URL.Query().Get("app"), r.URL.Query().Get("subject"), r.Method == http.MethodPut)
	})
	mux.Handle("PUT /vouches", setVouch)
	mux.Handle("DELETE /vouches", setVouch)
	mux.Handle("GET /offers", answer(func(r *http.Request) (api.OfferList, error) {
		return m.Inspector.Offers(r.Context(), r.URL.Query().Get("requester"))
	}))
	mux.Handle("POST /market-checks", answer(func(r *http.Request) (api.AppCheckList, error) {
		return m.Inspector.Check(r.Context(), r.URL.Query().Get("app"))
	}))
	mux.Handle("DELETE /guests", answer(func(*http.Request) (api.EndedGuests, error) {
		count, err := m.Guests.EndGuests()
		return api.EndedGuests{Count: count}, err
	}))
	mux.Handle("GET /guests/{id}/log", stream(m.getGuestLog))
	mux.Handle("PUT "+contractPath+"/secrets", answer(m.putSecrets))
	mux.Handle("POST "+contractPath+"/ssh-key", answerAbout(m.heldContract, func(r *http.Request, contract *api.ComputeContract) (api.SSHKey, error) {
		return m.Secrets.SSHKey(r.Context(), contract)
	}))
	mux.Handle("POST "+contractPath+"/ssh", stream(m.postSSH))
}

func (m MarketRoutes) getGuestLog(w http.ResponseWriter, r *http.Request) error {
	path, ok := m.Guests.GuestLog(r.PathValue("id"))
	if !ok {
		return notFound("no one guest's id starts with %.64q: `berth market status` lists those that run", r.PathValue("id"))
	}
	return serveLog(w, r, path)
}

func (m MarketRoutes) putSecrets(r *http.Request) (api.SSHKey, error) {
	var secrets api.ContractSecrets
	// JSON may need six bytes to escape one.
	if err := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 8*api.MaxSecretBytes)).Decode(&secrets); err != nil {
		return api.SSHKey{}, badRequest(`expected a body of up to 2 MiB, like {"files": [{"path": "/etc/token", "value": "..."}]}`)
	}
	return m.Secrets.Prepare(r.Context(), keyOf(r), secrets)
}

func (m MarketRoutes) heldContract(r *http.Request) (*api.ComputeContract, error) {
	c := new(api.ComputeContract)
	err := m.Objects.Get(r.Context(), keyOf(r), c)
	if err == nil && c.Status.Phase != api.ContractHeld {
		err = badRequest("VM %s is %s, not Held: %s", c.Name, c.Status.Phase, c.Status.Message)
	}
	return c, err
}

// postSSH connects a request's body and its answer to a guest's sshd.
func (m MarketRoutes) postSSH(w http.ResponseWriter, r *http.Request) error {
	contract, err := m.heldContract(r)
	if err != nil {
		return err
	}
	if r.ProtoMajor < 2 {
		return badRequest("this stream needs HTTP/2, which something between here and the daemon prevents")
	}
	conn, err := m.DialSSH(r.Context(), contract)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(r.Context(), func() { _ = conn.Close() })()
	w.Header().Set("Content-Type", "application/octet-stream")
	w.WriteHeader(http.StatusOK)
	_ = http.NewResponseController(w).Flush() // a client that has gone ends the copy below
	duplex.Relay(conn, r.Body, flushwriter.Wrap(w))
	return nil
}
