package claimstate

import (
	"strings"
	"testing"

	"github.com/berth/berth/appliance/api"
)

func TestATenantIsToldWhatATenantCanDo(t *testing.T) {
	const operators = "run `berth market trust add HANDLE`"
	for reason, want := range map[api.BidReason]string{
		"none": "no bidder has been found", api.BidNoOffering: "is not selling now", api.BidUnreadable: "does not answer",
		api.BidDenied: "you do not vouch for it", api.BidDeclined: "(its own words)", api.BidTooSmall: "request less",
	} {
		for _, contract := range []api.ComputeContractStatus{
			{Phase: api.ContractRequesting, Contract: api.Contract{RFP: api.RecordRef{URI: "at://request"}}},
			{Phase: api.ContractFailed, Contract: api.Contract{Outcome: api.OutcomeNoBids, Failure: operators}},
		} {
			if contract.Message = operators; reason != "none" {
				contract.Bids = []api.Bid{{Bidder: "did:plc:seller", Reason: reason, Refused: "its own words"}}
			}
			if got := ForTenant(contract); !strings.Contains(got.Message, want) || strings.Contains(got.Message+got.Contract.Failure, operators) {
				t.Errorf("%s gives %+v", reason, got)
			}
		}
	}
	if got := ForTenant(api.ComputeContractStatus{Phase: api.ContractHeld, Message: "held"}); got.Message != "held" {
		t.Errorf("a contract that is held says %q", got.Message)
	}
}
