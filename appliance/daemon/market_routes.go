//go:build linux

package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/util/flushwriter"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/link"
)

const guestDialTimeout = 30 * time.Second

func (d *daemon) marketRoutes(mux *http.ServeMux) {
	const contract = "/namespaces/{namespace}/computecontracts/{name}"
	mux.Handle("GET /vouches", answer(func(r *http.Request) (api.VouchList, error) {
		return d.market.Vouches(r.Context(), r.URL.Query().Get("app"))
	}))
	setVouch := answer(func(r *http.Request) (api.VouchList, error) {
		return d.market.SetVouch(r.Context(), r.URL.Query().Get("app"), r.URL.Query().Get("subject"), r.Method == http.MethodPut)
	})
	mux.Handle("PUT /vouches", setVouch)
	mux.Handle("DELETE /vouches", setVouch)
	mux.HandleFunc("GET /guests/{id}/log", func(w http.ResponseWriter, r *http.Request) {
		if path, ok := d.market.GuestLog(r.PathValue("id")); !ok {
			fail(w, notFound("no one guest's id starts with %.64q: `berth market status` lists those that run", r.PathValue("id")))
		} else if err := serveLog(w, r, path); err != nil {
			fail(w, err)
		}
	})
	mux.Handle("PUT "+contract+"/secrets", answer(func(r *http.Request) (api.SSHKey, error) {
		var secrets api.ContractSecrets
		// JSON may take six bytes for one.
		if err := json.NewDecoder(io.LimitReader(r.Body, 8*api.MaxSecretBytes)).Decode(&secrets); err != nil {
			return api.SSHKey{}, apierrors.NewBadRequest(`expected a body like {"files": [{"path": "/etc/token", "value": "..."}]}`)
		}
		return d.market.Prepare(r.Context(), keyOf(r), secrets)
	}))
	mux.Handle("POST "+contract+"/ssh-key", answer(func(r *http.Request) (api.SSHKey, error) {
		c, err := d.heldContract(r)
		if err != nil {
			return api.SSHKey{}, err
		}
		return d.market.SSHKey(r.Context(), c)
	}))
	mux.HandleFunc("POST "+contract+"/ssh", func(w http.ResponseWriter, r *http.Request) {
		if err := d.streamSSH(w, r); err != nil {
			fail(w, err)
		}
	})
}

func (d *daemon) heldContract(r *http.Request) (*api.ComputeContract, error) {
	c := new(api.ComputeContract)
	err := d.objects.Get(r.Context(), keyOf(r), c)
	if err == nil && c.Status.Phase != api.ContractHeld {
		err = apierrors.NewBadRequest(fmt.Sprintf("VM %s is %s, not Held: %s", c.Name, c.Status.Phase, c.Status.Message))
	}
	return c, err
}

// streamSSH joins a request's body and its answer to a guest's sshd. It returns an error only before it has answered.
func (d *daemon) streamSSH(w http.ResponseWriter, r *http.Request) error {
	c, err := d.heldContract(r)
	if err != nil {
		return err
	}
	ticket, err := link.ParseTicket(c.Status.Contract.VMAddress)
	if err != nil {
		return apierrors.NewBadRequest("the guest's address is an iroh ticket, which Berth cannot dial: give it to dumbpipe")
	}
	if r.ProtoMajor < 2 {
		return apierrors.NewBadRequest("this stream needs HTTP/2, which something between here and the daemon prevents")
	}
	var owner api.MarketRequester
	if err := d.objects.Get(r.Context(), client.ObjectKey{Namespace: c.Namespace, Name: c.Spec.Requester}, &owner); err != nil {
		return err
	}
	// A node of its own, since the appliance's may be the guest's relay and cannot dial itself.
	node, err := link.Open(link.Options{Private: d.knownLinks(owner.Spec.Network), Log: d.Log})
	if err != nil {
		return err
	}
	defer node.Close()
	dialling, cancel := context.WithTimeout(r.Context(), guestDialTimeout)
	defer cancel()
	conn, err := node.Dial(dialling, ticket, link.SSHService)
	if err != nil {
		return apierrors.NewServiceUnavailable("reach the guest: " + err.Error())
	}
	defer context.AfterFunc(r.Context(), func() { _ = conn.Close() })()
	w.Header().Set("Content-Type", "application/octet-stream")
	w.WriteHeader(http.StatusOK)
	_ = http.NewResponseController(w).Flush() // a client that has gone ends the copies below
	go func() {
		_, _ = io.Copy(conn, r.Body)
		_ = conn.CloseWrite()
	}()
	_, _ = io.Copy(flushwriter.Wrap(w), conn)
	return nil
}

// knownLinks says which private addresses a guest's ticket may lead to: this machine's own link, its relay,
// and the other machines of the configured market.
func (d *daemon) knownLinks(market api.MarketAccess) func(netip.AddrPort) bool {
	var known []netip.AddrPort
	if relay, err := link.ParseTicket(d.cfg.Load().Links.Relay); err == nil {
		known = relay.Addrs
	}
	d.links.mu.Lock()
	defer d.links.mu.Unlock()
	if d.links.node != nil {
		known = append(known, d.links.node.Ticket().Addrs...)
	}
	return func(address netip.AddrPort) bool {
		for _, target := range market.Hosts {
			if host, err := netip.ParseAddrPort(target); err == nil && host.Addr() == address.Addr() && !host.Addr().IsLoopback() {
				return true
			}
		}
		return slices.Contains(known, address)
	}
}
