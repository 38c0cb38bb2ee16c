//go:build linux

package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apiserver/pkg/util/flushwriter"

	"github.com/berth/berth/appliance/api"
)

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
	mux.Handle("DELETE /guests", answer(func(*http.Request) (api.EndedGuests, error) {
		count, err := d.market.EndGuests()
		return api.EndedGuests{Count: count}, err
	}))
	mux.HandleFunc("GET /guests/{id}/log", d.getGuestLog)
	mux.Handle("PUT "+contract+"/secrets", answer(func(r *http.Request) (api.SSHKey, error) {
		var secrets api.ContractSecrets
		// JSON may take six bytes for one.
		if err := json.NewDecoder(http.MaxBytesReader(nil, r.Body, 8*api.MaxSecretBytes)).Decode(&secrets); err != nil {
			return api.SSHKey{}, apierrors.NewBadRequest(`expected a body of up to 2 MiB, like {"files": [{"path": "/etc/token", "value": "..."}]}`)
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

func (d *daemon) getGuestLog(w http.ResponseWriter, r *http.Request) {
	if path, ok := d.market.GuestLog(r.PathValue("id")); !ok {
		fail(w, notFound("no one guest's id starts with %.64q: `berth market status` lists those that run", r.PathValue("id")))
	} else if err := serveLog(w, r, path); err != nil {
		fail(w, err)
	}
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
	if r.ProtoMajor < 2 {
		return apierrors.NewBadRequest("this stream needs HTTP/2, which something between here and the daemon prevents")
	}
	conn, err := d.dialGuest(r.Context(), c)
	if err != nil {
		return err
	}
	defer conn.Close()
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
