package api

import (
	"errors"
	"fmt"
	"strings"
	"time"
)

// InvitationFormat is the newest format of an invitation.
const InvitationFormat = 1

// Invitation is all that another machine needs to run one app of a local market. It holds a password.
//
// +kubebuilder:object:generate=false
type Invitation struct {
	Format int `json:"berthInvitation"`
	// Market and App are their names.
	Market string  `json:"market"`
	App    string  `json:"app"`
	Kind   AppKind `json:"kind"`
	// IssuedAt tells an invitation from those that it has replaced.
	IssuedAt time.Time `json:"issuedAt"`

	DID      string       `json:"did"`
	Handle   string       `json:"handle"`
	PDS      string       `json:"pds"`
	Password string       `json:"password"`
	Network  MarketAccess `json:"network"`
}

// Check returns an error unless an invitation is whole. The control API checks the rest when the app's object is made.
func (i Invitation) Check() error {
	switch {
	case i.Format > InvitationFormat:
		return fmt.Errorf("the invitation has format %d and this Berth knows formats up to %d: update it", i.Format, InvitationFormat)
	case i.Format < 1 || i.Kind != KindBidder && i.Kind != KindRequester || i.Password == "" || CheckDID(i.DID) != nil ||
		CheckName(i.Market) != nil || CheckName(i.App) != nil || !strings.HasPrefix(i.PDS, "https://") || i.Network.Dispatcher == "":
		return errors.New("this is not a whole invitation: copy all that `berth market invite` wrote")
	}
	return nil
}

// AppNamespace returns the namespace of a local market's app. No name has two dashes in a row, so no two apps share one.
func AppNamespace(market, app string) string { return market + "--" + app }

// JoinedPassword is the password of an app that has joined another machine's market.
//
// +kubebuilder:object:generate=false
type JoinedPassword struct {
	Password string `json:"password"`
}

// JoinedPasswordRef returns where the vault has the JoinedPassword of an app.
func JoinedPasswordRef(namespace, name string) string {
	return "market/joined/" + namespace + "/" + name
}
