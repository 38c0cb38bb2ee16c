//go:build linux

package httpapi

import (
	"context"
	"net/http"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
)

// InvitationRoutes invite other machines to a local market, and keep the passwords with which this one has joined theirs.
type InvitationRoutes struct {
	Objects client.Reader
	Markets interface {
		Invite(ctx context.Context, network *api.MarketNetwork, app string) (api.Invitation, error)
	}
	Vault interface {
		Put(ctx context.Context, path string, secret []byte) error
		Delete(ctx context.Context, path string) error
	}
	// Apps is told to try a bidder or a requester again, since a new password changes no object.
	Apps interface{ Retry(types.NamespacedName) }
}

func (i InvitationRoutes) register(mux *http.ServeMux) {
	mux.Handle("POST /namespaces/{namespace}/marketnetworks/{name}/invitations/{app}", answer(func(r *http.Request) (api.Invitation, error) {
		network := new(api.MarketNetwork)
		if err := i.Objects.Get(r.Context(), keyOf(r), network); err != nil {
			return api.Invitation{}, err
		}
		return i.Markets.Invite(r.Context(), network, r.PathValue("app"))
	}))
	const passwordPath = "/namespaces/{namespace}/joined-passwords/{name}"
	mux.Handle("PUT "+passwordPath, answerAbout(joinedPasswordRef, func(r *http.Request, ref string) (none struct{}, err error) {
		var given api.JoinedPassword
		// The decoder's error could quote the password.
		if readBody(r, &given, "") != nil || given.Password == "" {
			return none, badRequest(`expected a body of up to 4 KiB, like {"password": "..."}`)
		}
		defer i.Apps.Retry(keyOf(r))
		return none, i.Vault.Put(r.Context(), ref, []byte(given.Password))
	}))
	mux.Handle("DELETE "+passwordPath, answerAbout(joinedPasswordRef, func(r *http.Request, ref string) (struct{}, error) {
		return struct{}{}, i.Vault.Delete(r.Context(), ref)
	}))
}

func joinedPasswordRef(r *http.Request) (string, error) {
	key := keyOf(r)
	if api.CheckName(key.Namespace) != nil || api.CheckName(key.Name) != nil {
		return "", badRequest("an app's namespace and name have lowercase letters, digits and dashes")
	}
	return api.JoinedPasswordRef(key.Namespace, key.Name), nil
}
